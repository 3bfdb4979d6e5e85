package testkit

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apiextensions-apiserver/pkg/apihelpers"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/rest"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/apiutil"
)

const (
	// Group is the API group of the tests' CRDs.
	Group = "test.example.com"
	// Finalizer is one that no controller removes.
	Finalizer = "example.com/cleanup"
)

// CRD returns a namespaced CRD that takes any fields. The first version is stored, and defaults to v1.
func CRD(kind string, versions ...string) *apiextensionsv1.CustomResourceDefinition {
	plural := strings.ToLower(kind) + "s"
	crd := &apiextensionsv1.CustomResourceDefinition{
		ObjectMeta: metav1.ObjectMeta{Name: plural + "." + Group},
		Spec: apiextensionsv1.CustomResourceDefinitionSpec{
			Group: Group, Scope: apiextensionsv1.NamespaceScoped,
			Names: apiextensionsv1.CustomResourceDefinitionNames{Kind: kind, Plural: plural},
		},
	}
	if len(versions) == 0 {
		versions = []string{"v1"}
	}
	for i, version := range versions {
		crd.Spec.Versions = append(crd.Spec.Versions, apiextensionsv1.CustomResourceDefinitionVersion{
			Name: version, Served: true, Storage: i == 0,
			Schema: &apiextensionsv1.CustomResourceValidation{OpenAPIV3Schema: &apiextensionsv1.JSONSchemaProps{Type: "object", XPreserveUnknownFields: ptr.To(true)}},
		})
	}
	return crd
}

// WithStatus returns the CRD with a status subresource in its first version.
func WithStatus(crd *apiextensionsv1.CustomResourceDefinition) *apiextensionsv1.CustomResourceDefinition {
	crd.Spec.Versions[0].Subresources = &apiextensionsv1.CustomResourceSubresources{Status: &apiextensionsv1.CustomResourceSubresourceStatus{}}
	return crd
}

// DelaysCreates applies the API server's own rule to a CRD, at the moment when it was established.
func DelaysCreates(crd *apiextensionsv1.CustomResourceDefinition) bool {
	status := slices.IndexFunc(crd.ManagedFields, func(entry metav1.ManagedFieldsEntry) bool { return entry.Subresource == "status" })
	return crd.ManagedFields[status].Time.Sub(apihelpers.FindCRDCondition(crd, apiextensionsv1.Established).LastTransitionTime.Time) < 2*time.Second
}

// Custom returns a v1 object of a kind that CRD defined.
func Custom(kind, namespace, name string) *unstructured.Unstructured {
	object := &unstructured.Unstructured{}
	object.SetGroupVersionKind(schema.GroupVersionKind{Group: Group, Version: "v1", Kind: kind})
	object.SetNamespace(namespace)
	object.SetName(name)
	return object
}

// Meta returns the metadata of a new object.
func Meta(namespace, name string) metav1.ObjectMeta {
	return metav1.ObjectMeta{Namespace: namespace, Name: name}
}

// ConfigMap returns an empty ConfigMap.
func ConfigMap(namespace, name string) *corev1.ConfigMap {
	return &corev1.ConfigMap{ObjectMeta: Meta(namespace, name)}
}

// Namespace returns a Namespace.
func Namespace(name string) *corev1.Namespace { return &corev1.Namespace{ObjectMeta: Meta("", name)} }

// Claim returns a claim for 1 GiB.
func Claim(namespace, name string) *corev1.PersistentVolumeClaim {
	return &corev1.PersistentVolumeClaim{ObjectMeta: Meta(namespace, name), Spec: corev1.PersistentVolumeClaimSpec{
		AccessModes: []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOnce},
		Resources:   corev1.VolumeResourceRequirements{Requests: corev1.ResourceList{corev1.ResourceStorage: resource.MustParse("1Gi")}},
	}}
}

// BoundPod returns a pod on the node "n1" that mounts the claims.
func BoundPod(namespace, name string, claims ...string) *corev1.Pod {
	pod := &corev1.Pod{ObjectMeta: Meta(namespace, name), Spec: corev1.PodSpec{NodeName: "n1", Containers: []corev1.Container{{Name: "c", Image: "none"}}}}
	for _, claim := range claims {
		source := corev1.VolumeSource{PersistentVolumeClaim: &corev1.PersistentVolumeClaimVolumeSource{ClaimName: claim}}
		pod.Spec.Volumes = append(pod.Spec.Volumes, corev1.Volume{Name: claim, VolumeSource: source})
	}
	return pod
}

// Held returns the object with Finalizer on it.
func Held[O client.Object](object O) O {
	object.SetFinalizers(append(object.GetFinalizers(), Finalizer))
	return object
}

// A Client fails its test when a request does.
type Client struct {
	client.Client
	t testing.TB
}

// NewClient returns a Client for a test.
func NewClient(t testing.TB, config *rest.Config) Client {
	t.Helper()
	c, err := client.New(Quiet(config), client.Options{})
	Must(t, err)
	return Client{Client: c, t: t}
}

// Add creates an object, as a blocking dependent of any owners, and returns it.
func (c Client) Add(object client.Object, owners ...client.Object) client.Object {
	c.t.Helper()
	for _, owner := range owners {
		object.SetOwnerReferences(append(object.GetOwnerReferences(), c.Reference(owner)))
	}
	if _, custom := object.(*unstructured.Unstructured); custom {
		// Its CRD may not be established yet.
		Eventually(c.t, func() error { return c.Create(c.t.Context(), object) })
	} else {
		Must(c.t, c.Create(c.t.Context(), object))
	}
	return object
}

// Reference returns a blocking owner reference to an object.
func (c Client) Reference(owner client.Object) metav1.OwnerReference {
	c.t.Helper()
	gvk, err := apiutil.GVKForObject(owner, c.Scheme())
	Must(c.t, err)
	return metav1.OwnerReference{APIVersion: gvk.GroupVersion().String(), Kind: gvk.Kind, Name: owner.GetName(), UID: owner.GetUID(), BlockOwnerDeletion: ptr.To(true)}
}

// Remove deletes an object, with any one propagation policy.
func (c Client) Remove(object client.Object, policy ...metav1.DeletionPropagation) {
	c.t.Helper()
	options := &client.DeleteOptions{}
	for i := range policy {
		options.PropagationPolicy = &policy[i]
	}
	Must(c.t, c.Delete(c.t.Context(), object, options))
}

// Release removes every finalizer.
func (c Client) Release(object client.Object) {
	c.t.Helper()
	c.Merge(object, `{"metadata":{"finalizers":null}}`)
}

// Exists refreshes an object, and reports whether that very one is there.
func (c Client) Exists(object client.Object) bool {
	c.t.Helper()
	uid := object.GetUID()
	object.SetOwnerReferences(nil)
	object.SetFinalizers(nil)
	object.SetAnnotations(nil)
	err := c.Get(c.t.Context(), client.ObjectKeyFromObject(object), object)
	if !apierrors.IsNotFound(err) {
		Must(c.t, err)
	}
	return err == nil && (uid == "" || uid == object.GetUID())
}

// WantPresent fails the test if any of the objects is gone.
func (c Client) WantPresent(objects ...client.Object) {
	c.t.Helper()
	for _, object := range objects {
		if !c.Exists(object) {
			c.t.Errorf("%s is gone", describe(object))
		}
	}
}

// WantGone fails the test if any of the objects is there.
func (c Client) WantGone(objects ...client.Object) {
	c.t.Helper()
	for _, object := range objects {
		if c.Exists(object) {
			c.t.Errorf("%s is still there", describe(object))
		}
	}
}

// AwaitGone waits for objects to go. It does not rest on WaitForDeletion, which is under test.
func (c Client) AwaitGone(objects ...client.Object) {
	c.t.Helper()
	for _, object := range objects {
		Eventually(c.t, func() error { return Unless(!c.Exists(object), "%s is still there", describe(object)) })
	}
}

// AwaitTerminating waits for the deletion of objects to begin.
func (c Client) AwaitTerminating(objects ...client.Object) {
	c.t.Helper()
	for _, object := range objects {
		Eventually(c.t, func() error {
			return Unless(c.Exists(object) && object.GetDeletionTimestamp() != nil, "%s is not terminating", describe(object))
		})
	}
}

// Cascade deletes a new owner, and waits for its child to go. It also shows that
// the garbage collector has had its chance at what came before.
func (c Client) Cascade(namespace string) {
	c.t.Helper()
	owner := c.Add(&corev1.ConfigMap{ObjectMeta: metav1.ObjectMeta{Namespace: namespace, GenerateName: "owner-"}})
	child := c.Add(ConfigMap(namespace, "child-of-"+owner.GetName()), owner)
	c.Remove(owner)
	c.AwaitGone(child)
}

func describe(object client.Object) string {
	return fmt.Sprintf("%T %s", object, client.ObjectKeyFromObject(object))
}

// Quiet returns a copy of a config that logs no warnings, and has no rate limit.
func Quiet(config *rest.Config) *rest.Config {
	config = rest.CopyConfig(config)
	config.WarningHandlerWithContext, config.QPS = rest.NoWarnings{}, -1
	return config
}
