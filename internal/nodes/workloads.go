package nodes

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// siblingPatience is how long to wait for a workload's next pod, once it has some of them.
	siblingPatience = time.Second
	// schedulingPatience replaces siblingPatience while a pod is unscheduled. Before Kubernetes
	// 1.33, a pod with a new claim spends two seconds in the scheduler's back-off.
	schedulingPatience = 3 * time.Second
)

// podsOf returns the live pods that an object owns at any depth, as far as they have the containers that rules are limited to.
func (s *simulator) podsOf(ctx context.Context, target kube.Object, rules kubelet.Rules) (pods []kube.Object, err error) {
	var grown time.Time
	most, patience := 0, siblingPatience
	err = kube.Poll(ctx, func() (bool, error) {
		workload, err := s.client.Whole(target).Get(ctx, target.Name, metav1.GetOptions{})
		if err != nil && target.Kind.IsWorkload() {
			return false, client.IgnoreNotFound(err) // An operator may be about to make it.
		} else if err != nil {
			return false, err
		}
		target.UID = workload.GetUID()
		owned, err := s.client.OwnedPods(ctx, target)
		if err != nil {
			return false, err
		}
		live := slices.DeleteFunc(owned, func(pod corev1.Pod) bool { return !kubelet.Live(&pod) })
		pods = objectsOf(slices.DeleteFunc(slices.Clone(live), func(pod corev1.Pod) bool { return rules.Unmatched(pod.Spec) != nil }))
		if len(pods) == 0 {
			return false, cmp.Or(neverAnyMatch(workload, live, rules), neverAnyPod(target, workload))
		}
		if len(pods) > most {
			most, grown, patience = len(pods), time.Now(), siblingPatience
		}
		if slices.ContainsFunc(live, func(pod corev1.Pod) bool { return pod.Spec.NodeName == "" }) {
			patience = schedulingPatience
		}
		return int64(len(pods)) >= expectedPods(workload) || time.Since(grown) > patience, nil
	})
	if err != nil && ctx.Err() != nil && len(pods) > 0 {
		return nil, LateError{Objects: pods}
	} else if err != nil && ctx.Err() != nil {
		return nil, LateError{Objects: []kube.Object{target}}
	}
	return pods, err
}

// neverAnyMatch returns an error if the pods that a workload makes from now on will not fit the limits of rules.
// An object that has no template is judged by a pod that it has.
func neverAnyMatch(workload *unstructured.Unstructured, live []corev1.Pod, rules kubelet.Rules) error {
	var spec corev1.PodSpec
	template, _, _ := unstructured.NestedMap(workload.Object, "spec", "template", "spec")
	switch err := runtime.DefaultUnstructuredConverter.FromUnstructured(template, &spec); {
	case err == nil && len(spec.Containers) > 0:
		return rules.Unmatched(spec)
	case len(live) > 0:
		return rules.Unmatched(live[0].Spec)
	default:
		return nil
	}
}

// neverAnyPod returns an error if target will never have a live pod, so that waiting is of no use.
func neverAnyPod(target kube.Object, workload *unstructured.Unstructured) error {
	if !target.Kind.IsWorkload() {
		return errors.New("it owns no live pod; give a pod, a namespace, or a workload such as a Deployment, a StatefulSet or a Job")
	}
	for _, condition := range kube.Conditions(workload) {
		if target.Kind.Is("jobs.batch") && condition.Status == metav1.ConditionTrue && (condition.Type == "Complete" || condition.Type == "Failed") {
			return errors.New("it has finished, with the condition " + condition.Type + ", and makes no more pods")
		}
	}
	return nil
}

func expectedPods(workload *unstructured.Unstructured) int64 {
	for _, path := range [][]string{{"spec", "replicas"}, {"spec", "parallelism"}, {"status", "desiredNumberScheduled"}} {
		if count, found, _ := unstructured.NestedInt64(workload.Object, path...); found {
			return count
		}
	}
	return 1
}
