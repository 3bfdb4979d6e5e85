package kube

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/metadata"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const parallelRequests = 16

// An Object is the metadata of an object of any kind.
type Object struct {
	Kind Kind
	metav1.ObjectMeta
}

// Named returns an Object that has only a name.
func Named(kind Kind, namespace, name string) Object {
	return Object{Kind: kind, ObjectMeta: metav1.ObjectMeta{Namespace: namespace, Name: name}}
}

// String returns a name such as "Pod shop/db-0".
func (o Object) String() string { return o.Kind.Name + " " + QualifiedName(o.Namespace, o.Name) }

// QualifiedName returns "namespace/name", or the name alone, fit for printing.
func QualifiedName(namespace, name string) string {
	if namespace == "" {
		return printable.Name(name)
	}
	return printable.Name(namespace + "/" + name)
}

// OwnerName returns a name such as "Deployment web", fit for printing. The API server accepts any
// text as an owner's kind and name, so both may need quoting.
func OwnerName(owner metav1.OwnerReference) string {
	return printable.Name(owner.Kind) + " " + printable.Name(owner.Name)
}

// Terminating reports whether the object's deletion has begun.
func (o Object) Terminating() bool { return o.DeletionTimestamp != nil }

// InGracePeriod reports whether the object waits for a kubelet. Only a pod that is
// bound to a node does.
func (o Object) InGracePeriod() bool {
	return o.IsPod() && o.Terminating() && ptr.Deref(o.DeletionGracePeriodSeconds, 0) > 0
}

// IsPod reports whether the object is a pod.
func (o Object) IsPod() bool { return o.Kind.Is("pods") }

// IsCollectorFinalizer reports whether it is the garbage collector that removes a finalizer.
func IsCollectorFinalizer(finalizer string) bool {
	return finalizer == metav1.FinalizerDeleteDependents || finalizer == metav1.FinalizerOrphanDependents
}

// NeededFinalizers returns those that must stay even if the object is removed by force. Without its
// clean-up finalizer, a CRD's objects would stay in etcd, and reappear under a new CRD of the same name.
func (o Object) NeededFinalizers() []string {
	return slices.DeleteFunc(slices.Clone(o.Finalizers), func(name string) bool {
		return !o.Kind.Is(CRDResource) || name != apiextensionsv1.CustomResourceCleanupFinalizer
	})
}

func (c *Client) resource(kind Kind, namespace string) metadata.ResourceInterface {
	if !kind.Namespaced {
		namespace = ""
	}
	return c.Metadata.Resource(kind.GroupVersionResource).Namespace(namespace)
}

// Whole returns a client for the whole content of objects of o's kind, in o's namespace.
func (c *Client) Whole(o Object) dynamic.ResourceInterface {
	return c.Dynamic.Resource(o.Kind.GroupVersionResource).Namespace(o.Namespace)
}

// Get returns an object, and whether it exists. If uid is not empty, an object with the same name
// but another UID does not count.
func (c *Client) Get(ctx context.Context, kind Kind, namespace, name string, uid types.UID) (Object, bool, error) {
	found, err := c.resource(kind, namespace).Get(ctx, name, metav1.GetOptions{})
	switch {
	case apierrors.IsNotFound(err):
		return Object{}, false, nil
	case err != nil:
		return Object{}, false, err
	}
	return Object{Kind: kind, ObjectMeta: found.ObjectMeta}, uid == "" || uid == found.UID, nil
}

// Delete deletes the object with o's UID, never a newer one of the same name, and succeeds if it is
// gone already. If the options have preconditions, they replace the UID check, and Delete returns
// an error if they fail.
func (c *Client) Delete(ctx context.Context, o Object, options metav1.DeleteOptions) error {
	if options.Preconditions != nil {
		return client.IgnoreNotFound(c.resource(o.Kind, o.Namespace).Delete(ctx, o.Name, options))
	}
	_, err := c.delete(ctx, o, options, nil)
	return err
}

// DeleteNow is like Delete, with no grace period and no wait for dependents.
func (c *Client) DeleteNow(ctx context.Context, o Object) error {
	return c.Delete(ctx, o, metav1.DeleteOptions{GracePeriodSeconds: ptr.To[int64](0), PropagationPolicy: ptr.To(metav1.DeletePropagationBackground)})
}

// DeleteFirst is like Delete, but also reports whether this call was the one that deleted the
// object. It does nothing if somebody else has deleted the object since it was read.
func (c *Client) DeleteFirst(ctx context.Context, o Object, options metav1.DeleteOptions) (bool, error) {
	if deleted, err := c.delete(ctx, o, options, &o.ResourceVersion); deleted || err != nil {
		return deleted, err
	}
	now, exists, err := c.Get(ctx, o.Kind, o.Namespace, o.Name, o.UID)
	if !exists || now.Terminating() != o.Terminating() || now.InGracePeriod() != o.InGracePeriod() {
		return false, err
	}
	// The object has changed in some other way. Delete it whatever its resource version, because an
	// object that keeps changing must still be deleted.
	return c.delete(ctx, o, options, nil)
}

func (c *Client) delete(ctx context.Context, o Object, options metav1.DeleteOptions, resourceVersion *string) (bool, error) {
	options.Preconditions = &metav1.Preconditions{UID: &o.UID, ResourceVersion: resourceVersion}
	err := c.resource(o.Kind, o.Namespace).Delete(ctx, o.Name, options)
	if apierrors.IsNotFound(err) || apierrors.IsConflict(err) {
		return false, nil
	}
	return err == nil, err
}

// SetFinalizers replaces the object's finalizers, unless it has changed since it was read.
func (c *Client) SetFinalizers(ctx context.Context, o Object, finalizers []string, options metav1.PatchOptions) error {
	return c.patch(ctx, o, finalizers, o.OwnerReferences, options)
}

// SetOwners replaces the object's owner references, unless it has changed since it was read.
func (c *Client) SetOwners(ctx context.Context, o Object, owners []metav1.OwnerReference, options metav1.PatchOptions) error {
	return c.patch(ctx, o, o.Finalizers, owners, options)
}

func (c *Client) patch(ctx context.Context, o Object, finalizers []string, owners []metav1.OwnerReference, options metav1.PatchOptions) error {
	var patch struct {
		Metadata struct {
			ResourceVersion string                  `json:"resourceVersion"`
			Finalizers      []string                `json:"finalizers"`
			OwnerReferences []metav1.OwnerReference `json:"ownerReferences"`
		} `json:"metadata"`
	}
	patch.Metadata.ResourceVersion, patch.Metadata.Finalizers, patch.Metadata.OwnerReferences = o.ResourceVersion, finalizers, owners
	body, err := json.Marshal(patch)
	if err != nil {
		return err
	}
	if _, err := c.resource(o.Kind, o.Namespace).Patch(ctx, o.Name, types.MergePatchType, body, options); !apierrors.IsNotFound(err) {
		return err
	}
	return nil
}

// NudgeManager is the field manager that Nudge leaves in an object.
const NudgeManager = "kcmenv-nudge"

// Nudge gives an object a new resource version, and so its watchers an event. It changes only the managed fields.
func (c *Client) Nudge(ctx context.Context, o Object) error {
	patch := fmt.Appendf(nil, `[{"op":"add","path":"/metadata/managedFields/-","value":{"manager":%q,"operation":"Update","apiVersion":%q,
		"fieldsType":"FieldsV1","fieldsV1":{"f:metadata":{"f:annotations":{"f:kcmenv/%s":{}}}}}}]`, NudgeManager, o.Kind.GroupVersion(), rand.Text())
	_, err := c.Whole(o).Patch(ctx, o.Name, types.JSONPatchType, patch, metav1.PatchOptions{})
	return err
}

// EnsureNamespace creates a namespace if it is missing.
func (c *Client) EnsureNamespace(ctx context.Context, name string) error {
	namespaces := c.CoreV1().Namespaces()
	_, err := namespaces.Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = namespaces.Create(ctx, &corev1.Namespace{ObjectMeta: metav1.ObjectMeta{Name: name}}, metav1.CreateOptions{})
	}
	if apierrors.IsAlreadyExists(err) {
		return nil
	}
	return err
}

// ForEach runs do on many objects at once, and returns every error.
func ForEach(objects []Object, do func(Object) error) error {
	errs := make([]error, len(objects))
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	for i, o := range objects {
		group.Go(func() error {
			if err := do(o); err != nil {
				errs[i] = fmt.Errorf("%s: %w", o, printable.Error(err))
			}
			return nil
		})
	}
	_ = group.Wait() // The errors are in errs.
	return errors.Join(errs...)
}

// Filter returns the objects that keep accepts.
func Filter(objects []Object, keep func(Object) bool) []Object {
	return slices.DeleteFunc(slices.Clone(objects), func(o Object) bool { return !keep(o) })
}

// VersionOf parses a resource version. It returns zero for one that is not a number, as an
// aggregated API server's may be.
func VersionOf(resourceVersion string) uint64 {
	version, _ := strconv.ParseUint(resourceVersion, 10, 64)
	return version
}
