package secretcopy

import (
	"context"
	"maps"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/tools/clientcmd"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/cluster"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
)

const (
	// Finalizer holds a SecretCopy until its copies are gone, since an owner
	// reference cannot reach into another cluster.
	Finalizer = "example.com/remove-copies"
	// MembersNamespace holds a Secret for each member, with the key "kubeconfig".
	MembersNamespace = "operators"

	retryInterval = 500 * time.Millisecond
	memberTimeout = 5 * time.Second
)

type reconciler struct{ hub client.Client }

// Setup adds the operator to the hub's manager.
func Setup(manager ctrl.Manager) error {
	return ctrl.NewControllerManagedBy(manager).For(&SecretCopy{}).
		Watches(&corev1.Secret{}, &handler.EnqueueRequestForObject{}).
		Complete(reconciler{hub: manager.GetClient()})
}

func (r reconciler) Reconcile(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
	var wanted SecretCopy
	if err := r.hub.Get(ctx, request.NamespacedName, &wanted); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	deleting := !wanted.DeletionTimestamp.IsZero()
	if !deleting && controllerutil.AddFinalizer(&wanted, Finalizer) {
		return ctrl.Result{}, r.hub.Update(ctx, &wanted)
	}

	// One member that is down must not keep the others from being served.
	var result ctrl.Result
	status, act, done := map[string]string{}, r.copyTo, Copied
	if deleting {
		act, done = removeFrom, "Removed"
	}
	for _, name := range wanted.Spec.Members {
		member, err := r.connect(ctx, name)
		if err == nil {
			err = act(ctx, member, &wanted)
		}
		if status[name] = done; err != nil {
			status[name], result.RequeueAfter = err.Error(), retryInterval
		}
	}
	switch {
	case deleting && result.IsZero() && controllerutil.RemoveFinalizer(&wanted, Finalizer):
		return result, client.IgnoreNotFound(r.hub.Update(ctx, &wanted))
	case maps.Equal(status, wanted.Status.Members):
		return result, nil
	}
	wanted.Status.Members = status
	if err := r.hub.Status().Update(ctx, &wanted); err != nil {
		return ctrl.Result{}, client.IgnoreNotFound(err)
	}
	return result, nil
}

// connect reads the kubeconfig afresh, so that a member may come back at another address.
func (r reconciler) connect(ctx context.Context, name string) (client.Client, error) {
	var secret corev1.Secret
	if err := r.hub.Get(ctx, client.ObjectKey{Namespace: MembersNamespace, Name: name}, &secret); err != nil {
		return nil, err
	}
	cfg, err := clientcmd.RESTConfigFromKubeConfig(secret.Data["kubeconfig"])
	if err != nil {
		return nil, err
	}
	cfg.Timeout = memberTimeout
	// Secrets are read without a cache, so there is no need to start the member's cache.
	member, err := cluster.New(cfg, func(options *cluster.Options) {
		options.Client.Cache = &client.CacheOptions{DisableFor: []client.Object{&corev1.Secret{}}}
	})
	if err != nil {
		return nil, err
	}
	return member.GetClient(), nil
}

func copyOf(wanted *SecretCopy) *corev1.Secret {
	return &corev1.Secret{ObjectMeta: metav1.ObjectMeta{Namespace: wanted.Spec.TargetNamespace, Name: wanted.Name}}
}

func (r reconciler) copyTo(ctx context.Context, member client.Client, wanted *SecretCopy) error {
	var source corev1.Secret
	if err := r.hub.Get(ctx, client.ObjectKeyFromObject(wanted), &source); err != nil {
		return err
	}
	secret := copyOf(wanted)
	_, err := controllerutil.CreateOrUpdate(ctx, member, secret, func() error {
		secret.Data = source.Data
		return nil
	})
	return err
}

func removeFrom(ctx context.Context, member client.Client, wanted *SecretCopy) error {
	return client.IgnoreNotFound(member.Delete(ctx, copyOf(wanted)))
}
