package explain

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	// explainTimeout is the time taken past the deadline to find the causes.
	explainTimeout = 5 * time.Second
	// maxExplained is how many of the objects waited for get an explanation.
	maxExplained = 10
)

// WaitForDeletion waits until the objects are gone, and otherwise says why they are not.
func (c Cluster) WaitForDeletion(ctx context.Context, scheme *runtime.Scheme, objects ...client.Object) error {
	began := time.Now()
	ctx, cancel := kube.WithDefaultTimeout(ctx, kube.DefaultTimeout)
	defer cancel()
	var targets []kube.Object
	// A deadline that is near, or past, still deserves a look.
	look, stop := atLeast(ctx, explainTimeout)
	defer stop()
	err := persist(ctx, func() (err error) {
		targets, err = c.identify(look, scheme, objects)
		return err
	})
	if err != nil {
		return err
	}
	return c.awaitGone(ctx, targets, began)
}

// atLeast returns a context that ends with ctx, but no sooner than after a time.
func atLeast(ctx context.Context, minimum time.Duration) (context.Context, context.CancelFunc) {
	longer, cancel := context.WithCancel(context.WithoutCancel(ctx))
	timer := time.AfterFunc(minimum, func() { context.AfterFunc(ctx, cancel) })
	return longer, func() {
		timer.Stop()
		cancel()
	}
}

func (c Cluster) awaitGone(ctx context.Context, targets []kube.Object, began time.Time) error {
	err := kube.Poll(ctx, func() (bool, error) {
		for ; len(targets) > 0; targets = targets[1:] {
			t := targets[0]
			if _, exists, err := c.Client.Get(ctx, t.Kind, t.Namespace, t.Name, t.UID); kube.Refused(err) {
				return false, fmt.Errorf("wait for %s: %w", t, err)
			} else if exists || err != nil {
				return false, nil //nolint:nilerr // If the error lasts, the explanation gives it.
			}
		}
		return true, nil
	})
	// Ginkgo's time-outs cancel a context, and do not give it a deadline.
	if err == nil || ctx.Err() == nil {
		return err
	}
	grace, cancel := context.WithTimeout(context.WithoutCancel(ctx), explainTimeout)
	defer cancel()
	return c.stuck(grace, targets, ctx.Err(), time.Since(began).Round(100*time.Millisecond))
}

// persist repeats try for as long as it fails with a passingError.
func persist(ctx context.Context, try func() error) error {
	var last error
	err := kube.Poll(ctx, func() (bool, error) {
		if last = try(); errors.As(last, &passingError{}) {
			return false, nil
		}
		return true, last
	})
	if errors.As(last, &passingError{}) {
		return fmt.Errorf("the API server has not answered in time (%w): %w", err, last)
	}
	return err
}

// A passingError is a failed request that is worth repeating, since the API server may be paused or restarting.
type passingError struct{ error }

func (e passingError) Unwrap() error { return e.error }

func requestFailed(subject string, err error) error {
	if err == nil {
		return nil
	}
	if err = fmt.Errorf("look for %s: %w", subject, printable.Error(err)); kube.Refused(err) {
		return err
	}
	return passingError{err}
}

// identify finds each object's kind and UID, and leaves out those known to be gone.
func (c Cluster) identify(ctx context.Context, scheme *runtime.Scheme, objects []client.Object) ([]kube.Object, error) {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return nil, requestFailed("the objects' kinds", err)
	}
	var targets []kube.Object
	for i, object := range objects {
		if object == nil || reflect.ValueOf(object).Kind() == reflect.Pointer && reflect.ValueOf(object).IsNil() {
			return nil, fmt.Errorf("object %d of %d to wait for is nil", i+1, len(objects))
		}
		gvk, err := kindOf(object, scheme)
		if err != nil {
			return nil, err
		}
		kind, served := api.Find(gvk.GroupKind())
		if !served {
			if kind, served, err = c.undiscovered(ctx, gvk.GroupKind()); err != nil {
				return nil, requestFailed("the CRD of "+gvk.Kind, err)
			}
		}
		target := kube.Object{Kind: kind, ObjectMeta: metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID()}}
		switch {
		case target.Name == "":
			return nil, fmt.Errorf("the %s to wait for has no name", gvk.Kind)
		case !served && slices.ContainsFunc(api.Unavailable, func(gv schema.GroupVersion) bool { return gv.Group == gvk.Group }):
			return nil, fmt.Errorf("cannot look for %s %s: APIService %s.%s is unavailable", gvk.Kind, printable.Name(target.Name), gvk.Version, gvk.Group)
		case !served && target.UID == "":
			return nil, fmt.Errorf("the API server serves no kind %s; check the object's apiVersion and kind", gvk.GroupKind())
		case served && kind.Version == "":
			return nil, fmt.Errorf("cannot look for %s %s: its CustomResourceDefinition serves no version; serve one", gvk.Kind, printable.Name(target.Name))
		case !served:
			continue // It existed once, so it went with its CRD.
		case kind.Namespaced && target.Namespace == "":
			return nil, fmt.Errorf("%s to wait for has no namespace", target)
		case target.UID == "":
			found, exists, err := c.Client.Get(ctx, kind, target.Namespace, target.Name, "")
			if err != nil {
				return nil, requestFailed(target.String(), err)
			} else if !exists {
				continue
			}
			target.UID = found.UID
		}
		targets = append(targets, target)
	}
	return targets, nil
}

// undiscovered finds a kind by its CRD, which may be too new for discovery, or
// may keep its objects but serve no version.
func (c Cluster) undiscovered(ctx context.Context, groupKind schema.GroupKind) (kube.Kind, bool, error) {
	crds, err := c.Client.Extensions.ApiextensionsV1().CustomResourceDefinitions().List(ctx, metav1.ListOptions{})
	if kube.Refused(err) {
		return kube.Kind{}, false, nil // For this user, discovery has the last word.
	} else if err != nil {
		return kube.Kind{}, false, err
	}
	for _, crd := range crds.Items {
		if crd.Spec.Group != groupKind.Group || crd.Spec.Names.Kind != groupKind.Kind {
			continue
		}
		kind := kube.Kind{Name: groupKind.Kind, Namespaced: crd.Spec.Scope == apiextensionsv1.NamespaceScoped}
		kind.Group, kind.Resource = crd.Spec.Group, crd.Spec.Names.Plural
		for _, version := range crd.Spec.Versions {
			if version.Served {
				kind.Version = version.Name
			}
		}
		return kind, true, nil
	}
	return kube.Kind{}, false, nil
}

func kindOf(object client.Object, scheme *runtime.Scheme) (schema.GroupVersionKind, error) {
	for _, scheme := range []*runtime.Scheme{scheme, clientgoscheme.Scheme} {
		if gvk, err := apiutil.GVKForObject(object, scheme); err == nil {
			return gvk, nil
		}
	}
	if gvk := object.GetObjectKind().GroupVersionKind(); gvk.Kind != "" {
		return gvk, nil
	}
	return schema.GroupVersionKind{}, fmt.Errorf("the kind of %T %q is unknown; add its type to the Environment's Scheme, or set its apiVersion and kind", object, object.GetName())
}

// Explained is an object that is still there, and why.
type Explained struct {
	kube.Object
	Why string
}

// A StuckError is a time-out with its causes.
type StuckError struct {
	// Explained holds those of the objects that are terminating.
	Explained []Explained

	report string
	ended  error
}

func (e StuckError) Error() string { return e.report }

// GomegaString keeps Gomega from printing every field after the message.
func (StuckError) GomegaString() string { return "" }

func (e StuckError) Unwrap() error { return e.ended }

// stuck returns nil if the objects have gone after all.
func (c Cluster) stuck(ctx context.Context, targets []kube.Object, ended error, waited time.Duration) error {
	var reports []string
	var explained []Explained
	for i, target := range targets {
		if len(reports) == maxExplained || i > 0 && ctx.Err() != nil {
			reports = append(reports, fmt.Sprintf("and up to %d more objects", len(targets)-i))
			break
		}
		subject := fmt.Sprintf("%s %q", strings.ToLower(target.Kind.Name), strings.TrimPrefix(target.Namespace+"/"+target.Name, "/"))
		o, exists, err := c.Client.Get(ctx, target.Kind, target.Namespace, target.Name, target.UID)
		switch {
		case err != nil:
			reports = append(reports, fmt.Sprintf("%s may still exist after %s:\n  %s: cannot be read: %v", subject, waited, target, printable.Error(err)))
		case exists && o.Terminating():
			why := c.Explain(ctx, o)
			explained = append(explained, Explained{Object: o, Why: why})
			reports = append(reports, fmt.Sprintf("%s is still terminating after %s:\n%s", subject, waited, why))
		case exists:
			reports = append(reports, fmt.Sprintf("%s still exists after %s:\n%s", subject, waited, c.Explain(ctx, o)))
		}
	}
	if len(reports) == 0 {
		return nil
	}
	return StuckError{Explained: explained, report: strings.Join(reports, "\n"), ended: ended}
}
