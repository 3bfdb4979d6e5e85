package sweep

import (
	"context"
	"errors"
	"slices"

	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// remove takes the next step in removing an object, whatever holds it.
func (r *reset) remove(ctx context.Context, o kube.Object) error {
	if isAdmission(o) {
		r.noteWrite(o)
	}
	if !o.Terminating() || o.InGracePeriod() {
		return r.Client.DeleteNow(ctx, o)
	}
	needed := o.NeededFinalizers()
	switch {
	case len(needed) < len(o.Finalizers):
		return r.setFinalizers(ctx, o, needed)
	case o.Kind.Is(kube.CRDResource):
		return r.loosen(ctx, o.Name)
	case o.Kind.Is("namespaces"):
		return r.finishNamespace(ctx, o)
	default:
		return nil
	}
}

func (r *reset) setFinalizers(ctx context.Context, o kube.Object, finalizers []string) error {
	// If a test has finalized a namespace by hand, the objects left in it cannot be changed
	// until the namespace exists again. A later pass removes the namespace again.
	if o.Namespace != "" {
		if err := r.Client.EnsureNamespace(ctx, o.Namespace); err != nil {
			return err
		}
	}
	err := r.Client.SetFinalizers(ctx, o, finalizers, metav1.PatchOptions{})
	// The object may be older than its CRD's schema. A kept CRD gets its own back afterwards.
	if crd := crdName(o.Kind); apierrors.IsInvalid(err) && r.entries[crd].content != nil {
		return errors.Join(err, r.loosen(ctx, crd.Name))
	}
	if err != nil && !apierrors.IsConflict(err) {
		return errors.Join(err, r.loosenUnwanted(ctx, o.Kind))
	}
	return err
}

func (r *reset) finishNamespace(ctx context.Context, o kube.Object) error {
	r.Sweep(o)
	namespace, err := r.Client.CoreV1().Namespaces().Get(ctx, o.Name, metav1.GetOptions{})
	if err != nil || namespace.UID != o.UID || slices.Contains(namespace.Spec.Finalizers, corev1.FinalizerKubernetes) {
		return nil //nolint:nilerr // The next pass sees whether it is still there.
	}
	namespace.Spec.Finalizers = nil
	_, err = r.Client.CoreV1().Namespaces().Finalize(ctx, namespace, metav1.UpdateOptions{})
	return err
}

// loosenUnwanted is loosen for the CRD of a kind, if there is one and it is a test's own.
func (r *reset) loosenUnwanted(ctx context.Context, kind kube.Kind) error {
	crd := crdName(kind)
	if _, kept := r.entries[crd]; kept || r.baseline.launched {
		return nil
	}
	return r.loosen(ctx, crd.Name)
}

// loosen makes a CRD serve and accept any object, without a webhook, so that its objects can be removed.
func (r *reset) loosen(ctx context.Context, name string) error {
	crds := r.Client.Extensions.ApiextensionsV1().CustomResourceDefinitions()
	crd, err := crds.Get(ctx, name, metav1.GetOptions{})
	if err != nil {
		return client.IgnoreNotFound(err)
	}
	loose := crd.DeepCopy()
	loose.Spec.Conversion = &apiextensionsv1.CustomResourceConversion{Strategy: apiextensionsv1.NoneConverter}
	for i, version := range loose.Spec.Versions {
		loose.Spec.Versions[i] = apiextensionsv1.CustomResourceDefinitionVersion{
			Name: version.Name, Served: true, Storage: version.Storage,
			Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: ptr.To(true)}},
		}
	}
	r.mu.Lock()
	r.loosened.Insert(name)
	r.mu.Unlock()
	if equality.Semantic.DeepEqual(loose, crd) {
		return nil
	}
	_, err = crds.Update(ctx, loose, metav1.UpdateOptions{})
	return client.IgnoreNotFound(err)
}
