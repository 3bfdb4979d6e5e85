package kcmtest_test

import (
	"slices"
	"testing"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func (f *fixture) refresh(object client.Object) {
	f.t.Helper()
	kit.Must(f.t, f.Get(f.t.Context(), client.ObjectKeyFromObject(object), object))
}

func (f *fixture) want(holds bool, what string, state any) {
	f.t.Helper()
	if !holds {
		f.t.Errorf("after Settle, it is not so that %s: %+v", what, state)
	}
}

func inState(template *corev1.PodTemplateSpec, state kcmenv.PodState) {
	template.Annotations = map[string]string{"kcmenv/pod-state": string(state)}
}

func TestSettleWaitsForTheClustersShortTimers(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]func(*fixture){
		"the Job controller's batch": func(f *fixture) {
			job := kit.Job(f.ns, "job")
			inState(&job.Spec.Template, kcmenv.PodExited(0))
			f.Add(job)
			f.settle()
			f.refresh(job)
			f.want(job.Status.CompletionTime != nil, "the Job is complete", job.Status)
		},
		"a Job's time to live": func(f *fixture) {
			job := kit.Job(f.ns, "job")
			job.Spec.Completions, job.Spec.TTLSecondsAfterFinished = ptr.To[int32](0), ptr.To[int32](2)
			f.Add(job)
			f.settle()
			f.WantGone(job)
		},
		"a Job's deadline": func(f *fixture) {
			job := kit.Job(f.ns, "job")
			job.Spec.ActiveDeadlineSeconds = ptr.To[int64](4)
			f.Add(job)
			f.settle()
			f.refresh(job)
			f.want(job.Status.Failed == 1, "the Job has failed", job.Status)
		},
		"the scheduler's polling of volumes": func(f *fixture) {
			class := &storagev1.StorageClass{ObjectMeta: kit.Meta("", f.ns), Provisioner: volumes.Provisioner, VolumeBindingMode: ptr.To(storagev1.VolumeBindingWaitForFirstConsumer)}
			set := kit.StatefulSet(f.ns, "db", 2)
			set.Spec.VolumeClaimTemplates[0].Spec.StorageClassName = &class.Name
			f.Add(class)
			f.Add(set)
			f.settle()
			f.refresh(set)
			f.want(set.Status.ReadyReplicas == 2, "both pods are ready", set.Status)
		},
		"the stages of a claim's growth": func(f *fixture) {
			claim := kit.Claim(f.ns, "data")
			f.Add(claim)
			f.settle()
			f.Merge(claim, `{"spec":{"resources":{"requests":{"storage":"2Gi"}}}}`)
			f.settle()
			f.refresh(claim)
			f.want(claim.Status.Capacity.Storage().String() == "2Gi", "the claim has grown", claim.Status)
		},
		"the provisioner's retry": func(f *fixture) {
			clone := kit.Claim(f.ns, "clone")
			clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "data"}
			f.Add(clone)
			f.settle()
			f.Add(kit.Claim(f.ns, "data"))
			f.settle()
			f.refresh(clone)
			f.want(clone.Status.Phase == corev1.ClaimBound, "the clone is bound", clone.Status)
		},
		"minReadySeconds": func(f *fixture) {
			web := kit.Deployment(f.ns, "web", 1)
			web.Spec.MinReadySeconds = 2
			f.Add(web)
			f.settle()
			f.refresh(web)
			f.want(web.Status.AvailableReplicas == 1, "the pod is available", web.Status)
		},
		"the progress deadline of pods that crash": func(f *fixture) {
			web := kit.Deployment(f.ns, "web", 1)
			web.Spec.ProgressDeadlineSeconds = ptr.To[int32](1)
			inState(&web.Spec.Template, kcmenv.PodCrashing)
			f.Add(web)
			f.settle()
			f.refresh(web)
			exceeded := slices.ContainsFunc(web.Status.Conditions, func(c appsv1.DeploymentCondition) bool { return c.Reason == "ProgressDeadlineExceeded" })
			f.want(exceeded, "the deadline has passed", web.Status)
		},
		"a pod's deadline": func(f *fixture) {
			pod := kit.Pod(f.ns, "pod")
			pod.Spec.ActiveDeadlineSeconds = ptr.To[int64](2)
			f.Add(pod)
			f.settle()
			f.refresh(pod)
			f.want(pod.Status.Phase == corev1.PodFailed, "the pod has failed", pod.Status)
		},
		"the delay before endpoints are restored": func(f *fixture) {
			f.Add(kit.Service(f.ns, "web"))
			f.Add(kit.Pod(f.ns, "web"))
			f.settle()
			kit.Must(f.t, f.DeleteAllOf(f.t.Context(), &discoveryv1.EndpointSlice{}, client.InNamespace(f.ns)))
			f.settle()
			var list discoveryv1.EndpointSliceList
			kit.Must(f.t, f.List(f.t.Context(), &list, client.InNamespace(f.ns)))
			f.want(len(list.Items) == 1 && len(list.Items[0].Endpoints) == 1, "the Service has its endpoint", list.Items)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env, c := useNodes(t)
			test(fixtureOn(t, env, c, t.Name()))
		})
	}
}

func TestSettleWaitsForANewKindAndNotForAPausedCollector(t *testing.T) {
	env, c := useBasic(t)
	f := fixtureOn(t, env, c, t.Name())
	crd := f.Add(kit.CRD("Late"))
	defer f.Remove(crd)
	owner := f.Add(kit.Custom("Late", f.ns, "owner"))
	child := f.Add(f.child(), owner)
	f.Remove(owner)
	f.settle()
	f.WantGone(child)

	kit.Must(t, env.ControllerManager.PauseGC())
	defer func() { kit.Must(t, env.ControllerManager.ResumeGC(t.Context())) }()
	child = f.Add(f.child(), f.Add(f.it()))
	f.Remove(f.it())
	f.settle()
	f.WantPresent(child)
}

func TestALostNodeComesBackAfterTheReport(t *testing.T) {
	env, c := useNodes(t)
	f := fixtureOn(t, env, c, t.Name())
	db := f.Add(kit.StatefulSet(f.ns, "db", 1))
	f.settle()
	lost := &corev1.Node{ObjectMeta: kit.Meta("", f.PodsOf(db)[0].Spec.NodeName)}
	kcmtest.LoseNode(f.user, env, lost.Name)
	f.wantPassing()
	f.user.Errorf("the database has not failed over")
	f.user.end()
	f.wantFailure("db-0", "no kubelet has confirmed its deletion", "is unreachable")
	f.refresh(lost)
	f.want(len(lost.Spec.Taints) == 0, "the node is back", lost.Spec.Taints)

	kcmtest.LoseNode(f.user, env, "node-9")
	f.user.end()
	f.wantFailure("kcmtest.LoseNode", "no such node", "node-1 to node-3")
}
