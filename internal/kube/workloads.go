package kube

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/types"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// IsWorkload reports whether k is a built-in kind that makes pods.
func (k Kind) IsWorkload() bool {
	return slices.ContainsFunc([]string{
		"deployments.apps", "replicasets.apps", "statefulsets.apps", "daemonsets.apps", "replicationcontrollers", "jobs.batch", "cronjobs.batch",
	}, k.Is)
}

// OwnedPods returns the pods that an object owns, at any depth.
func (c *Client) OwnedPods(ctx context.Context, owner Object) ([]corev1.Pod, error) {
	api, err := c.Discover(ctx)
	if err != nil {
		return nil, err
	}
	list, err := c.CoreV1().Pods(owner.Namespace).List(ctx, metav1.ListOptions{})
	if err != nil {
		return nil, err
	}
	leadsToOwner := map[types.UID]bool{owner.UID: true}
	var owned func(metav1.ObjectMeta) bool
	owned = func(meta metav1.ObjectMeta) bool {
		return slices.ContainsFunc(meta.OwnerReferences, func(reference metav1.OwnerReference) bool {
			kind, served := api.Find(schema.FromAPIVersionAndKind(reference.APIVersion, reference.Kind).GroupKind())
			if _, known := leadsToOwner[reference.UID]; served && !known && err == nil {
				// Add the entry before recursing, so that a cycle of owners ends.
				leadsToOwner[reference.UID] = false
				var above Object
				var exists bool
				above, exists, err = c.Get(ctx, kind, meta.Namespace, reference.Name, reference.UID)
				leadsToOwner[reference.UID] = exists && owned(above.ObjectMeta)
			}
			return leadsToOwner[reference.UID]
		})
	}
	pods := slices.DeleteFunc(list.Items, func(pod corev1.Pod) bool { return !owned(pod.ObjectMeta) })
	return pods, err
}

// Referenced looks up the objects that a pod needs, and returns those that exist.
func (c *Client) Referenced(ctx context.Context, pod *corev1.Pod) (kubelet.Found, error) {
	found, core := kubelet.Found{}, c.CoreV1()
	for _, reference := range kubelet.References(pod) {
		var err error
		switch reference.Kind {
		case kubelet.SecretKind:
			var secret *corev1.Secret
			if secret, err = core.Secrets(pod.Namespace).Get(ctx, reference.Name, metav1.GetOptions{}); err == nil {
				found[reference] = kubelet.Keys{Plain: slices.Collect(maps.Keys(secret.Data))}
			}
		case kubelet.ConfigMapKind:
			var configMap *corev1.ConfigMap
			if configMap, err = core.ConfigMaps(pod.Namespace).Get(ctx, reference.Name, metav1.GetOptions{}); err == nil {
				found[reference] = kubelet.Keys{Plain: slices.Collect(maps.Keys(configMap.Data)), Binary: slices.Collect(maps.Keys(configMap.BinaryData))}
			}
		case kubelet.ClaimKind:
			var claim *corev1.PersistentVolumeClaim
			if claim, err = core.PersistentVolumeClaims(pod.Namespace).Get(ctx, reference.Name, metav1.GetOptions{}); err == nil && claim.Spec.VolumeName != "" {
				found[reference] = kubelet.Keys{}
			}
		}
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
	}
	return found, nil
}

// Conditions returns the conditions in the status of an object of any kind. It ignores a field
// whose value has an unexpected type, since a custom kind may use the same name for something else.
func Conditions(object *unstructured.Unstructured) (conditions []metav1.Condition) {
	items, _, _ := unstructured.NestedSlice(object.Object, "status", "conditions")
	for _, item := range items {
		fields, _ := item.(map[string]any)
		text := func(name string) string {
			value, _ := fields[name].(string)
			return value
		}
		generation, _ := fields["observedGeneration"].(int64)
		conditions = append(conditions, metav1.Condition{
			Type: text("type"), Status: metav1.ConditionStatus(text("status")), Reason: text("reason"), Message: text("message"), ObservedGeneration: generation,
		})
	}
	return conditions
}
