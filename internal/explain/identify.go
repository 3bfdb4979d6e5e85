package explain

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	clientgoscheme "k8s.io/client-go/kubernetes/scheme"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// Name finds the kind, namespace and name of each of a caller's objects, which need not exist.
func (c Cluster) Name(ctx context.Context, scheme *runtime.Scheme, objects ...client.Object) (targets []kube.Object, _ error) {
	// Allow time for one attempt, even if the deadline is near or past.
	look, stop := atLeast(ctx, explainTimeout)
	defer stop()
	err := persist(ctx, func() (err error) {
		targets, err = c.describe(look, scheme, objects, false)
		return err
	})
	return targets, err
}

// KindOf finds the kind of a caller's object, which need not have a name.
func (c Cluster) KindOf(ctx context.Context, scheme *runtime.Scheme, object client.Object) (kube.Kind, error) {
	if isNil(object) {
		return kube.Kind{}, errors.New("the object is nil; give one of the kind, such as &corev1.Secret{}")
	}
	gvk, err := kindOf(object, scheme)
	if err != nil {
		return kube.Kind{}, err
	}
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return kube.Kind{}, err
	}
	kind, served, err := c.find(ctx, api, gvk.GroupKind())
	if err == nil && !served {
		err = notServed(gvk)
	}
	return kind, err
}

func isNil(object client.Object) bool {
	return object == nil || reflect.ValueOf(object).Kind() == reflect.Pointer && reflect.ValueOf(object).IsNil()
}

func notServed(gvk schema.GroupVersionKind) error {
	return fmt.Errorf("the API server serves no kind %s; check the object's apiVersion and kind", gvk.GroupKind())
}

// identify finds each object's kind and UID, and leaves out those known to be gone.
func (c Cluster) identify(ctx context.Context, scheme *runtime.Scheme, objects []client.Object) ([]kube.Object, error) {
	targets, err := c.describe(ctx, scheme, objects, true)
	if err != nil {
		return nil, err
	}
	for i, target := range targets {
		targets[i].UID, err = c.uidOf(ctx, target)
		if err != nil {
			return nil, err
		}
	}
	return kube.Filter(targets, func(o kube.Object) bool { return o.UID != "" }), nil
}

// uidOf returns o's UID or, if it has none, that of the object with its name, or "".
func (c Cluster) uidOf(ctx context.Context, o kube.Object) (types.UID, error) {
	if o.UID != "" {
		return o.UID, nil
	}
	found, _, err := c.Client.Get(ctx, o.Kind, o.Namespace, o.Name, "")
	return found.UID, requestFailed(o.String(), err)
}

// describe returns the kind and name of each object. An object that was deleted along with its CRD
// is left out if mayBeGone is set, and is an error otherwise.
func (c Cluster) describe(ctx context.Context, scheme *runtime.Scheme, objects []client.Object, mayBeGone bool) ([]kube.Object, error) {
	api, err := c.Client.Discover(ctx)
	if err != nil {
		return nil, requestFailed("the objects' kinds", err)
	}
	var targets []kube.Object
	for i, object := range objects {
		if isNil(object) {
			return nil, fmt.Errorf("object %d of %d to wait for is nil", i+1, len(objects))
		}
		gvk, err := kindOf(object, scheme)
		if err != nil {
			return nil, err
		}
		kind, served, err := c.find(ctx, api, gvk.GroupKind())
		if err != nil {
			return nil, requestFailed("the CRD of "+gvk.Kind, err)
		}
		target := kube.Object{Kind: kind, ObjectMeta: metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), UID: object.GetUID()}}
		switch {
		case target.Name == "":
			return nil, fmt.Errorf("the %s to wait for has no name", gvk.Kind)
		case !served && slices.ContainsFunc(api.Unavailable, func(gv schema.GroupVersion) bool { return gv.Group == gvk.Group }):
			return nil, fmt.Errorf("cannot look for %s %s: APIService %s.%s is unavailable", gvk.Kind, printable.Name(target.Name), gvk.Version, gvk.Group)
		case !served && (target.UID == "" || !mayBeGone):
			return nil, notServed(gvk)
		case served && kind.Version == "":
			return nil, fmt.Errorf("cannot look for %s %s: its CustomResourceDefinition serves no version; serve one", gvk.Kind, printable.Name(target.Name))
		case !served:
			continue // The object has a UID, so it existed once and was deleted with its CRD.
		case kind.Namespaced && target.Namespace == "":
			return nil, fmt.Errorf("%s to wait for has no namespace", target)
		case !kind.Namespaced:
			target.Namespace = ""
		}
		targets = append(targets, target)
	}
	return targets, nil
}

// find returns a kind. If discovery does not list it, find looks for its CRD. The CRD may be
// too new for discovery, or may still have objects but serve no version.
func (c Cluster) find(ctx context.Context, api kube.API, groupKind schema.GroupKind) (kube.Kind, bool, error) {
	if kind, served := api.Find(groupKind); served {
		return kind, true, nil
	}
	crds, err := c.Client.Extensions.ApiextensionsV1().CustomResourceDefinitions().List(ctx, metav1.ListOptions{})
	if kube.Refused(err) {
		return kube.Kind{}, false, nil // This user may not list CRDs, so trust discovery.
	} else if err != nil {
		return kube.Kind{}, false, err
	}
	for _, crd := range crds.Items {
		if kind := kube.KindOf(&crd); kind.GroupKind() == groupKind {
			return kind, true, nil
		}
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
