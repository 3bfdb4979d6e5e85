package rbac

import (
	"context"
	"encoding/json"
	"errors"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A ref names an account, a role or a binding.
type ref struct {
	kind            kube.Kind
	namespace, name string
}

func refOf(object client.Object) ref {
	gvk := object.GetObjectKind().GroupVersionKind()
	plural, _ := meta.UnsafeGuessKindToResource(gvk)
	kind := kube.Kind{GroupVersionResource: plural, Name: gvk.Kind, Namespaced: object.GetNamespace() != "", Deletable: true}
	return ref{kind: kind, namespace: object.GetNamespace(), name: object.GetName()}
}

func accountRef(account types.NamespacedName) ref {
	return ref{kind: kube.Core("ServiceAccount", true), namespace: account.Namespace, name: account.Name}
}

func (r ref) object() kube.Object { return kube.Named(r.kind, r.namespace, r.name) }

func patch(ctx context.Context, c *kube.Client, object client.Object, dryRun []string) error {
	body, err := json.Marshal(object)
	if err != nil {
		return err
	}
	options := metav1.PatchOptions{FieldManager: "kcmenv", Force: ptr.To(true), DryRun: dryRun}
	_, err = c.Whole(refOf(object).object()).Patch(ctx, object.GetName(), types.ApplyPatchType, body, options)
	return err
}

// changesRole reports whether err refuses a change to a binding's roleRef. That field is immutable,
// so the binding has to be deleted and created again.
func changesRole(err error) bool {
	var status apierrors.APIStatus
	if !apierrors.IsInvalid(err) || !errors.As(err, &status) || status.Status().Details == nil {
		return false
	}
	causes := status.Status().Details.Causes
	return len(causes) == 1 && causes[0].Field == "roleRef"
}

func apply(ctx context.Context, c *kube.Client, object client.Object) error {
	if namespace := object.GetNamespace(); namespace != "" {
		if err := c.EnsureNamespace(ctx, namespace); err != nil {
			return err
		}
	}
	err := patch(ctx, c, object, nil)
	if !changesRole(err) {
		return err
	}
	if err := c.Whole(refOf(object).object()).Delete(ctx, object.GetName(), metav1.DeleteOptions{}); err != nil {
		return err
	}
	return patch(ctx, c, object, nil)
}

// ensureAccount creates an account if it is missing, and returns its UID.
func ensureAccount(ctx context.Context, c *kube.Client, account types.NamespacedName) (types.UID, error) {
	if err := c.EnsureNamespace(ctx, account.Namespace); err != nil {
		return "", err
	}
	accounts := c.CoreV1().ServiceAccounts(account.Namespace)
	found, err := accounts.Get(ctx, account.Name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		found, err = accounts.Create(ctx, &corev1.ServiceAccount{ObjectMeta: metav1.ObjectMeta{Name: account.Name}}, metav1.CreateOptions{})
	}
	if apierrors.IsAlreadyExists(err) {
		found, err = accounts.Get(ctx, account.Name, metav1.GetOptions{})
	}
	if err != nil {
		return "", err
	}
	return found.UID, nil
}

// putBack makes an object what it was before it was applied. before is nil if it did not exist.
func putBack(ctx context.Context, c *kube.Client, r ref, before *unstructured.Unstructured) error {
	objects := c.Whole(r.object())
	if before == nil {
		return client.IgnoreNotFound(objects.Delete(ctx, r.name, metav1.DeleteOptions{}))
	}
	now, exists, err := c.Get(ctx, r.kind, r.namespace, r.name, "")
	if !exists || now.ResourceVersion == before.GetResourceVersion() {
		return err
	}
	before = before.DeepCopy()
	before.SetUID("")
	before.SetResourceVersion("")
	_, err = objects.Update(ctx, before, metav1.UpdateOptions{})
	if !changesRole(err) {
		return err
	}
	if err := objects.Delete(ctx, r.name, metav1.DeleteOptions{}); err != nil {
		return err
	}
	_, err = objects.Create(ctx, before, metav1.CreateOptions{})
	return err
}
