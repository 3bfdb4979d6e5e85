package kube

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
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
	found := kubelet.Found{}
	for _, reference := range kubelet.References(pod) {
		// A pod may name what no object can be named, and client-go refuses to ask for that.
		if reference.Name == "" || len(rest.IsValidPathSegmentName(reference.Name)) > 0 {
			continue
		}
		content, err := c.contentOf(ctx, pod.Namespace, reference)
		if client.IgnoreNotFound(err) != nil {
			return nil, err
		}
		if err == nil && (content.Claim == nil || bound(content.Claim)) {
			found[reference] = content
		}
	}
	return found, nil
}

// bound also goes by the binder's annotation, as the scheduler does, because the phase follows a moment later.
func bound(claim *corev1.PersistentVolumeClaim) bool {
	completed := metav1.HasAnnotation(claim.ObjectMeta, "pv.kubernetes.io/bind-completed") && claim.Status.Phase != corev1.ClaimLost
	return claim.Spec.VolumeName != "" && (completed || claim.Status.Phase == corev1.ClaimBound)
}

// contentOf relies on a typed client's returning an empty object along with an error.
func (c *Client) contentOf(ctx context.Context, namespace string, reference kubelet.Reference) (kubelet.Content, error) {
	core := c.CoreV1()
	switch reference.Kind {
	case kubelet.SecretKind:
		secret, err := core.Secrets(namespace).Get(ctx, reference.Name, metav1.GetOptions{})
		return kubelet.Content{Keys: slices.Collect(maps.Keys(secret.Data))}, err
	case kubelet.ConfigMapKind:
		configMap, err := core.ConfigMaps(namespace).Get(ctx, reference.Name, metav1.GetOptions{})
		return kubelet.Content{Keys: slices.Collect(maps.Keys(configMap.Data)), BinaryKeys: slices.Collect(maps.Keys(configMap.BinaryData))}, err
	case kubelet.ClaimKind:
		claim, err := core.PersistentVolumeClaims(namespace).Get(ctx, reference.Name, metav1.GetOptions{})
		return kubelet.Content{Claim: claim}, err
	default:
		_, err := core.ServiceAccounts(namespace).Get(ctx, reference.Name, metav1.GetOptions{})
		return kubelet.Content{}, err
	}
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
		generation, _ := observedIn(fields)
		conditions = append(conditions, metav1.Condition{
			Type: text("type"), Status: metav1.ConditionStatus(text("status")), Reason: text("reason"), Message: text("message"), ObservedGeneration: generation,
		})
	}
	return conditions
}

// ObservedGeneration returns the generation that an object's status is for, if the status tells.
func ObservedGeneration(object *unstructured.Unstructured) (generation int64, found bool) {
	status, _ := object.Object["status"].(map[string]any)
	return observedIn(status)
}

// observedIn also reads a generation that is written as a string, as Argo Rollouts does.
func observedIn(fields map[string]any) (generation int64, found bool) {
	generation, err := strconv.ParseInt(fmt.Sprint(fields["observedGeneration"]), 10, 64)
	return generation, err == nil
}
