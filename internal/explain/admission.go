package explain

import (
	"context"
	"errors"
	"fmt"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

func dryRun() []string { return []string{metav1.DryRunAll} }

// refuses makes a dry run as actor, and reports whether admission refuses it. If so, it adds
// that to the explanation.
func (e *explainer) refuses(ctx context.Context, actor kube.Identity, o kube.Object, attempt string, request func(context.Context) error) bool {
	if e.hung || !e.mayProbe(o) {
		return false
	}
	err := e.Client.Probe(ctx, func(ctx context.Context) error { return request(kube.As(ctx, actor)) })
	if e.hung = errors.Is(err, kube.ErrHanging); !kube.RefusedByAdmission(err) {
		return false
	}
	e.say(o, fmt.Sprintf("%s fails: %v", attempt, err))
	return true
}

// mayProbe reports whether a dry run may be made on o. It keeps dry runs away from other people's
// objects, because their webhooks would see the requests.
func (e *explainer) mayProbe(o kube.Object) bool {
	if e.MayProbe != nil && !e.MayProbe(o) {
		return false
	}
	return !e.Foreign || o.UID == e.subject.UID || e.subject.Kind.Is("namespaces") && o.Namespace == e.subject.Name
}

func (e *explainer) refusesDelete(ctx context.Context, actor kube.Identity, o kube.Object) bool {
	return e.refuses(ctx, actor, o, "deleting it", func(ctx context.Context) error {
		return e.Client.Delete(ctx, o, metav1.DeleteOptions{DryRun: dryRun()})
	})
}

func (e *explainer) refusesUpdate(ctx context.Context, actor kube.Identity, o kube.Object, attempt string, finalizers []string) bool {
	return e.refuses(ctx, actor, o, attempt, func(ctx context.Context) error {
		return e.Client.SetFinalizers(ctx, o, finalizers, metav1.PatchOptions{DryRun: dryRun()})
	})
}

// refusesFinalize makes dry runs of the namespace controller's last two steps, and reports whether
// admission refuses either. It makes none on a cluster that kcmenv did not start.
func (e *explainer) refusesFinalize(ctx context.Context, o kube.Object, namespace *corev1.Namespace) bool {
	if e.Foreign {
		return false
	}
	namespaces, options := e.Client.CoreV1().Namespaces(), metav1.UpdateOptions{DryRun: dryRun()}
	return e.refuses(ctx, e.Manager, o, "finalizing it", func(ctx context.Context) error {
		_, err := namespaces.Finalize(ctx, namespace, options)
		return err
	}) || e.refuses(ctx, e.Manager, o, "updating its status", func(ctx context.Context) error {
		_, err := namespaces.UpdateStatus(ctx, namespace, options)
		return err
	})
}

// remover returns who removes a finalizer.
func (e *explainer) remover(finalizer string) kube.Identity {
	switch {
	case kube.IsCollectorFinalizer(finalizer):
		return e.Collector
	case finalizerControllers[finalizer] != "":
		return e.Manager
	default:
		return kube.Identity{}
	}
}

// AskedAbout returns the Cluster for a question that names only one object, or none for "". On a
// cluster that kcmenv did not start, it makes no dry run on any other.
func (c Cluster) AskedAbout(uid types.UID) Cluster {
	if c.Foreign {
		c.MayProbe = func(o kube.Object) bool { return o.UID == uid }
	}
	return c
}
