package activity

import (
	"context"
	"errors"
	"slices"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	jobController = "job-controller"
	// jobBatch is how long the Job controller collects changes to a Job and its pods before it acts.
	jobBatch = time.Second
	// rounding allows for an object's times being cut to whole seconds, and for the second that some
	// controllers add to make up for that.
	rounding = 2 * time.Second
)

// addAt adds a timer that goes off some seconds after a time in an object.
func (l *look) addAt(what string, since metav1.Time, seconds int64) {
	// A longer time would overflow, and is as good as never.
	const century = 100 * 365 * 24 * 60 * 60
	due := since.Add(time.Duration(min(seconds, century)) * time.Second)
	l.add(what, due, due.Add(rounding))
}

func (l *look) findJobs(ctx context.Context) error {
	if !l.Status(jobController).Runs() {
		return nil
	}
	jobs, err := covered[*batchv1.Job](ctx, l, "jobs.batch", l.Client.BatchV1().Jobs(""))
	for _, job := range jobs {
		name := named("Job", job)
		end := slices.IndexFunc(job.Status.Conditions, func(c batchv1.JobCondition) bool {
			return (c.Type == batchv1.JobComplete || c.Type == batchv1.JobFailed) && c.Status == corev1.ConditionTrue
		})
		if end < 0 {
			l.addAfterChange("the Job controller is about to look at "+name, jobBatch, job.Namespace, "jobs.batch", "pods")
		}
		if limit := job.Spec.ActiveDeadlineSeconds; end < 0 && limit != nil && job.Status.StartTime != nil {
			l.addAt(name+" is about to reach its activeDeadlineSeconds", *job.Status.StartTime, *limit)
		}
		if ttl := job.Spec.TTLSecondsAfterFinished; end >= 0 && ttl != nil && job.DeletionTimestamp == nil {
			l.addAt(name+" is about to reach its ttlSecondsAfterFinished", job.Status.Conditions[end].LastTransitionTime, int64(*ttl))
		}
	}
	return err
}

// findCronJobs takes every CronJob to be due at each full minute, which spares parsing its schedule.
func (l *look) findCronJobs(ctx context.Context) error {
	if !l.Status("cronjob-controller").Runs() {
		return nil
	}
	cronJobs, err := covered[*batchv1.CronJob](ctx, l, "cronjobs.batch", l.Client.BatchV1().CronJobs(""))
	minute := l.began.Add(-reactionTime).Truncate(time.Minute).Add(time.Minute)
	for _, cronJob := range cronJobs {
		if !ptr.Deref(cronJob.Spec.Suspend, false) {
			l.add(named("CronJob", cronJob)+" may be about to run", minute, minute.Add(reactionTime))
		}
	}
	return err
}

func (l *look) findProgressDeadlines(ctx context.Context) error {
	if !l.Status("deployment-controller").Runs() {
		return nil
	}
	deployments, err := covered[*appsv1.Deployment](ctx, l, "deployments.apps", l.Client.AppsV1().Deployments(""))
	for _, deployment := range deployments {
		for _, c := range deployment.Status.Conditions {
			if c.Type == appsv1.DeploymentProgressing && c.Status == corev1.ConditionTrue && c.Reason != "NewReplicaSetAvailable" {
				limit := ptr.Deref(deployment.Spec.ProgressDeadlineSeconds, 0)
				l.addAt(named("Deployment", deployment)+" is about to reach its progressDeadlineSeconds", c.LastUpdateTime, int64(limit))
			}
		}
	}
	return err
}

// findUnavailable adds the end of minReadySeconds, for the pods that are ready but not yet available.
func (l *look) findUnavailable(ctx context.Context) error {
	apps := l.Client.AppsV1()
	replicaSets, replicaSetsErr := covered[*appsv1.ReplicaSet](ctx, l, "replicasets.apps", apps.ReplicaSets(""))
	statefulSets, statefulSetsErr := covered[*appsv1.StatefulSet](ctx, l, "statefulsets.apps", apps.StatefulSets(""))
	daemonSets, daemonSetsErr := covered[*appsv1.DaemonSet](ctx, l, "daemonsets.apps", apps.DaemonSets(""))
	errs := []error{replicaSetsErr, statefulSetsErr, daemonSetsErr}
	find := func(controller string, owner metav1.Object, minReady, ready, available int32) {
		if minReady > 0 && ready > available && l.Status(controller).Runs() {
			errs = append(errs, l.findReadyPods(ctx, owner, minReady))
		}
	}
	for _, set := range replicaSets {
		find("replicaset-controller", set, set.Spec.MinReadySeconds, set.Status.ReadyReplicas, set.Status.AvailableReplicas)
	}
	for _, set := range statefulSets {
		find("statefulset-controller", set, set.Spec.MinReadySeconds, set.Status.ReadyReplicas, set.Status.AvailableReplicas)
	}
	for _, set := range daemonSets {
		find("daemonset-controller", set, set.Spec.MinReadySeconds, set.Status.NumberReady, set.Status.NumberAvailable)
	}
	return errors.Join(errs...)
}

func (l *look) findReadyPods(ctx context.Context, owner metav1.Object, minReady int32) error {
	pods, err := covered[*corev1.Pod](ctx, l, "pods", l.Client.CoreV1().Pods(owner.GetNamespace()))
	for _, pod := range pods {
		if ready := kubelet.Condition(pod.Status, corev1.PodReady); ready.Status == corev1.ConditionTrue && metav1.IsControlledBy(pod, owner) {
			l.addAt(named("Pod", pod)+" is about to have been ready for minReadySeconds", ready.LastTransitionTime, int64(minReady))
		}
	}
	return err
}
