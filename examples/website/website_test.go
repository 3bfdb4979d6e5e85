package website

import (
	"context"
	"slices"
	"testing"

	"github.com/go-logr/logr"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/watch"
	ctrl "sigs.k8s.io/controller-runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kcmenv/envtest-kcm/examples/internal/suite"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestWebsite(t *testing.T) {
	ctrl.SetLogger(logr.Discard())
	env := &kcmenv.Environment{CRDDirectoryPaths: []string{"config/crd"}, Scheme: suite.Scheme(t, AddToScheme)}
	kcmtest.Start(t, env)
	c := kcmtest.Client(t, env)

	t.Run("under its own RBAC, the page comes and goes with the site", func(t *testing.T) {
		cfg, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "operators", Name: "website"}, "config/rbac")
		suite.Must(t, err)
		kcmtest.Manager(t, env, cfg, ctrl.Options{}, Setup)
		site, page := &Website{ObjectMeta: metav1.ObjectMeta{Namespace: kcmtest.Namespace(t, env), Name: "home"}, Page: "hello"}, &corev1.ConfigMap{}
		suite.Must(t, c.Create(t.Context(), site))
		suite.Eventually(t, "the page exists", func() bool { return c.Get(t.Context(), client.ObjectKeyFromObject(site), page) == nil })

		suite.Must(t, env.DeleteAndWait(t.Context(), site))
		if denials, err := env.Denials(); err != nil || len(denials) > 0 {
			t.Errorf("got the denials %v, %v", denials, err)
		}
	})

	// An informer that may not watch falls back on listing, so the operator works and only
	// seems slow.
	t.Run("a role that lacks watch is named", func(t *testing.T) {
		cfg, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "operators", Name: "forgetful"}, "testdata/no-watch.yaml")
		suite.Must(t, err)
		kcmtest.Manager(t, env, cfg, ctrl.Options{}, Setup)
		want := kcmenv.Denial{User: "system:serviceaccount:operators:forgetful", Verb: "watch", Resource: "configmaps"}
		suite.Eventually(t, "the missing verb is named", func() bool {
			denials, err := env.Denials()
			suite.Must(t, err)
			return slices.Contains(denials, want)
		})
		t.Log(want)
	})

	t.Run("the reconciler lets a foreground delete finish", func(t *testing.T) {
		if recreatesChildren(t, env, Reconciler{c}) {
			t.Error("it re-created the page of a site that is being deleted")
		}
	})

	t.Run("the same check catches a reconciler that ignores deletionTimestamp", func(t *testing.T) {
		faulty := reconcile.Func(func(ctx context.Context, request ctrl.Request) (ctrl.Result, error) {
			var site Website
			if err := c.Get(ctx, request.NamespacedName, &site); err != nil {
				return ctrl.Result{}, client.IgnoreNotFound(err)
			}
			return ctrl.Result{}, Reconciler{c}.publish(ctx, &site)
		})
		if !recreatesChildren(t, env, faulty) {
			t.Error("the bug went unnoticed")
		}
	})
}

// recreatesChildren reconciles a site in the middle of a foreground delete, and reports
// whether the reconciler re-created its page. Plain envtest never reaches that state,
// because nothing deletes the page.
func recreatesChildren(t *testing.T, env *kcmenv.Environment, reconciler reconcile.Reconciler) bool {
	c, err := client.NewWithWatch(env.Config, client.Options{Scheme: env.Scheme})
	suite.Must(t, err)
	ctx, ns := t.Context(), kcmtest.Namespace(t, env)
	// A finalizer keeps the site in that state for as long as the check needs.
	site, page := &Website{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "home", Finalizers: []string{"example.com/hold"}}}, &corev1.ConfigMap{}
	suite.Must(t, c.Create(ctx, site))
	request := ctrl.Request{NamespacedName: client.ObjectKeyFromObject(site)}
	_, err = reconciler.Reconcile(ctx, request)
	suite.Must(t, err)
	suite.Must(t, c.Get(ctx, request.NamespacedName, page))
	// Make sure that the garbage collector knows about the page: create a later ConfigMap
	// whose owner is missing, and wait until it is collected.
	stray := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{
		Namespace: ns, Name: "stray", OwnerReferences: []metav1.OwnerReference{{APIVersion: "v1", Kind: "Secret", Name: "absent", UID: "absent"}},
	}}
	suite.Must(t, c.Create(ctx, stray))
	suite.Must(t, env.WaitForDeletion(ctx, stray))
	// The garbage collector may delete a re-created page before a Get could see it, so use a watch.
	events, err := c.Watch(ctx, &corev1.ConfigMapList{}, &client.ListOptions{Namespace: ns, Raw: &metav1.ListOptions{ResourceVersion: page.ResourceVersion}})
	suite.Must(t, err)
	defer events.Stop()

	suite.Must(t, c.Delete(ctx, site, client.PropagationPolicy(metav1.DeletePropagationForeground)))
	suite.Must(t, env.WaitForDeletion(ctx, page))
	_, err = reconciler.Reconcile(ctx, request)
	suite.Must(t, err)
	// In the watch, this ConfigMap marks the end of what the reconciler did.
	last := &corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: ns, Name: "last"}}
	suite.Must(t, c.Create(ctx, last))
	suite.Must(t, c.Patch(ctx, site, client.RawPatch(types.MergePatchType, []byte(`{"metadata":{"finalizers":null}}`))))

	for event := range events.ResultChan() {
		if added, ok := event.Object.(*corev1.ConfigMap); ok && event.Type == watch.Added && (added.Name == page.Name || added.Name == last.Name) {
			return added.Name == page.Name
		}
	}
	t.Fatal("the watch ended early")
	return false
}
