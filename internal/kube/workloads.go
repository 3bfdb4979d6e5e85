package kube

import (
	"context"
	"maps"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// IsWorkload reports whether k is a built-in kind that makes pods.
func (k Kind) IsWorkload() bool {
	return slices.ContainsFunc([]string{
		"deployments.apps", "replicasets.apps", "statefulsets.apps", "daemonsets.apps", "replicationcontrollers", "jobs.batch", "cronjobs.batch",
	}, k.Is)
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
