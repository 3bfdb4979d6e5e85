package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	discoveryv1 "k8s.io/api/discovery/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func briefly(t *testing.T) context.Context { return kit.Within(t, 100*time.Millisecond) }

// awaitUnready waits until WaitForReady times out with all of causes.
func awaitUnready(t *testing.T, env *kcmenv.Environment, object client.Object, causes ...string) {
	t.Helper()
	kit.Eventually(t, func() error {
		err := env.WaitForReady(briefly(t), object)
		if !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("got %v, want a time-out that says %q", err, causes)
		}
		return kit.Lacks(err.Error(), causes...)
	})
}

func TestWaitForReadyFollowsTheChainToTheCause(t *testing.T) {
	env, c, ns := nodes.use(t)
	owner, db := c.Add(kit.Custom("Widget", ns, "shop")), kit.StatefulSet(ns, "db", 2)
	db.Spec.VolumeClaimTemplates[0].Spec.StorageClassName = &ns
	c.Add(&storagev1.StorageClass{ObjectMeta: kit.Meta("", ns), Provisioner: "example.com/disks"})
	c.Add(db, owner)
	c.Add(kit.Service(ns, "typo"), owner)
	awaitUnready(t, env, owner, fmt.Sprintf("widget %q is not ready after", ns+"/shop"), "no Ready or Available condition", "no pod matches its selector app=typo",
		"\n  StatefulSet "+ns+"/db: 0 of 2 replicas are ready\n  Pod "+ns+"/db-0: Pending; PodScheduled is False", "unbound immediate PersistentVolumeClaims",
		"\n  PersistentVolumeClaim "+ns+"/data-db-0: Pending, and not bound", "has the provisioner example.com/disks")

	picky, foreign := kit.Deployment(ns, "picky", 2), kit.Pod(ns, "foreign")
	picky.Spec.Template.Spec.NodeSelector, foreign.Spec.SchedulerName = map[string]string{"disk": "ssd"}, "other"
	awaitUnready(t, env, c.Add(picky), "and 1 more: Pending", "didn't match Pod's node affinity/selector")
	awaitUnready(t, env, c.Add(kit.Service(ns, "picky")), "no ready endpoint", "didn't match Pod's node affinity/selector")
	awaitUnready(t, env, c.Add(foreign), `is its scheduler "other" running?`)
	awaitUnready(t, env, kit.Job(ns, "absent"), "it does not exist")
}

func TestWaitForReadyNamesWhatRefusesThePods(t *testing.T) {
	env, c, ns := nodes.use(t)
	quota := &corev1.ResourceQuota{ObjectMeta: kit.Meta(ns, "none"), Spec: corev1.ResourceQuotaSpec{Hard: corev1.ResourceList{corev1.ResourcePods: resource.MustParse("0")}}}
	c.Add(quota)
	kit.Eventually(t, func() error {
		return kit.Lacks(fmt.Sprint(c.Create(t.Context(), kit.Pod(ns, "probe"), client.DryRunAll)), "exceeded quota")
	})
	awaitUnready(t, env, c.Add(kit.Deployment(ns, "web", 1)), "exceeded quota: none")
	awaitUnready(t, env, c.Add(kit.Job(ns, "backup")), "exceeded quota: none")
	c.Merge(kit.Namespace(ns), `{"metadata":{"labels":{"pod-security.kubernetes.io/enforce":"restricted"}}}`)
	awaitUnready(t, env, c.Add(kit.StatefulSet(ns, "db", 1)), "violates PodSecurity")
	awaitUnready(t, env, c.Add(kit.DaemonSet(ns, "agent")), "violates PodSecurity")
}

func TestWaitForReadyHeedsAStatefulSetsStrategy(t *testing.T) {
	env, c, ns := nodes.use(t)
	db := kit.StatefulSet(ns, "db", 2)
	db.Spec.UpdateStrategy.RollingUpdate = &appsv1.RollingUpdateStatefulSetStrategy{Partition: ptr.To[int32](1)}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(db)))
	setImage(t, c, db, "app:2")
	kit.Must(t, env.WaitForReady(t.Context(), db))
	if pods := c.PodsOf(db); pods[0].Spec.Containers[0].Image != "app:1" || pods[1].Spec.Containers[0].Image != "app:2" {
		t.Errorf("got %v", pods)
	}
	c.Merge(db, `{"spec":{"updateStrategy":{"type":"OnDelete","rollingUpdate":null}}}`)
	awaitUnready(t, env, db, "1 of 2 replicas are updated, and under OnDelete")
	c.Remove(kit.Pod(ns, "db-0"))
	kit.Must(t, env.WaitForReady(t.Context(), db))
}

func TestWaitForReadyFailsAtOnceOnAFailedJob(t *testing.T) {
	env, c, ns := nodes.use(t)
	job := kit.Job(ns, "backup")
	job.Spec.BackoffLimit, job.Spec.Template.Annotations = ptr.To[int32](0), map[string]string{"kcmenv/pod-state": "Exited:7"}
	err := env.WaitForReady(t.Context(), kit.Pod(ns, "never"), c.Add(job))
	if kit.WantError(t, err, "has failed", "BackoffLimitExceeded", `container "app" exited with code 7`); errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("it waited out its time: %v", err)
	}
}

func TestWaitForReadyWithoutNodes(t *testing.T) {
	env, c, ns := stock.use(t)
	web := kit.Deployment(ns, "web", 1)
	for _, object := range []client.Object{web, kit.Pod(ns, "web"), kit.Claim(ns, "data"), kit.Service(ns, "web"), kit.Job(ns, "backup")} {
		kit.WantError(t, env.WaitForReady(briefly(t), c.Add(object)), "set Nodes or KCM_NODES")
	}
	web.Status = appsv1.DeploymentStatus{ObservedGeneration: web.Generation, Replicas: 1, UpdatedReplicas: 1, ReadyReplicas: 1, AvailableReplicas: 1}
	kit.Must(t, c.Status().Update(t.Context(), web))
	kit.Must(t, env.WaitForReady(t.Context(), web))
	kit.WantError(t, env.WaitForReady(t.Context(), kit.Custom("Wigdet", ns, "typo")), "serves no kind")
}

func TestWaitForReadyWantsAConditionOfTheCurrentGeneration(t *testing.T) {
	env, c, ns := stock.use(t)
	widget := c.Add(kit.Custom("Widget", ns, "shop"))
	// This kind has no status subresource, so each patch is a new generation.
	for _, test := range []struct{ status, want string }{
		{`{"conditions":[{"type":"Ready","status":"False","reason":"Booting"}]}`, "Ready is False: Booting"},
		{`{"conditions":[{"type":"Ready","status":"True","observedGeneration":2}]}`, "is for generation 2, and its spec is at generation 3"},
		{`{"conditions":[{"type":"Ready","status":"True","observedGeneration":4}]}`, ""},
		{`{"conditions":[{"type":"Available","status":"True"}],"observedGeneration":4}`, "is for generation 4"},
		{`{"observedGeneration":"of another type"}`, ""},
		{`{"conditions":"of another type"}`, "no Ready or Available condition"},
	} {
		kit.Must(t, c.Patch(t.Context(), widget, client.RawPatch(types.MergePatchType, []byte(`{"status":`+test.status+`}`))))
		if err := env.WaitForReady(briefly(t), widget); test.want == "" {
			kit.Must(t, err)
		} else {
			kit.WantError(t, err, test.want)
		}
	}
}

func TestNodesDoNothingOnAnExistingCluster(t *testing.T) {
	host, _, ns := nodes.use(t)
	env := &kcmenv.Environment{UseExistingCluster: ptr.To(true), Config: host.Config, Nodes: 5}
	c := start(t, env)
	logged.AwaitLine(t, "Nodes and KCM_NODES do nothing on an existing cluster")
	c.WantGone(node("node-5"))
	web, secretive := c.Add(kit.Deployment(ns, "web", 1)), kit.Pod(ns, "secretive")
	kit.Must(t, env.WaitForReady(t.Context(), web))
	kit.Mount(&secretive.Spec, "key", corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "key"}})
	awaitUnready(t, env, c.Add(secretive), `secret "key" not found`)
	kit.WantError(t, env.SetPodState(t.Context(), web, kcmenv.PodUnready), "existing cluster")
	kit.WantError(t, env.SetNodeReady(t.Context(), "node-1", false), "existing cluster")
}

// k8s.io/endpointslice/utils.go, getEndpointPorts, leaves out a port whose name a pod lacks.
func TestAServiceNeedsAnEndpointForEachPort(t *testing.T) {
	env, c, ns := nodes.use(t)
	pod, service := kit.Pod(ns, "web"), kit.Service(ns, "web")
	pod.Spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "http", ContainerPort: 8080}}
	service.Spec.Ports = []corev1.ServicePort{{Name: "a", Port: 80, TargetPort: intstr.FromString("http")}, {Name: "b", Port: 81, TargetPort: intstr.FromString("metrics")}}
	c.Add(pod)
	awaitUnready(t, env, c.Add(service), `no ready endpoint for its port 81, because no ready pod has a TCP port named "metrics"`)
	kit.Must(t, c.Patch(t.Context(), service, strategic(`{"spec":{"ports":[{"port":81,"targetPort":"http"}]}}`)))
	kit.Must(t, env.WaitForReady(t.Context(), service))

	// This stands for a slice that its controller has yet to bring up to date.
	c.Add(&discoveryv1.EndpointSlice{
		ObjectMeta:  metav1.ObjectMeta{Namespace: ns, Name: "stale", Labels: map[string]string{discoveryv1.LabelServiceName: "web"}},
		AddressType: discoveryv1.AddressTypeIPv4, Endpoints: []discoveryv1.Endpoint{{Addresses: []string{current(t, c, pod).Status.PodIP}}},
		Ports: []discoveryv1.EndpointPort{{Name: ptr.To("a")}, {Name: ptr.To("b")}},
	})
	kit.Must(t, env.SetPodState(t.Context(), pod, kcmenv.PodUnready))
	kit.WantError(t, env.WaitForReady(briefly(t), service), "no ready endpoint")
	kit.Must(t, env.SetPodState(t.Context(), pod, kcmenv.PodReady))
	kit.Must(t, c.Patch(t.Context(), service, strategic(`{"spec":{"ports":[{"port":81,"targetPort":"htp"}]}}`)))
	kit.WantError(t, env.WaitForReady(briefly(t), service), `"htp"`)
}

// pkg/controller/deployment/progress.go, syncRolloutStatus.
func TestWaitForReadyEndsAtAProgressDeadlineButNotAfterARollback(t *testing.T) {
	env, c, ns := nodes.use(t)
	web := kit.Deployment(ns, "web", 1)
	web.Spec.ProgressDeadlineSeconds = ptr.To[int32](2)
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(web)))
	for i, cure := range []func(){
		func() { setImage(t, c, web, "app:1") },
		func() { kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodReady)) },
	} {
		// Each round has a new image. On a return to an old ReplicaSet, Kubernetes 1.38 can miss the deadline.
		bad := fmt.Sprint("app:", 2+i)
		kit.Must(t, env.SetPodState(t.Context(), kit.Namespace(ns), kcmenv.PodNoImage.ForImage(bad)))
		setImage(t, c, web, bad)
		err := env.WaitForReady(t.Context(), web)
		if kit.WantError(t, err, "has failed", "ProgressDeadlineExceeded", "ImagePullBackOff"); errors.Is(err, context.DeadlineExceeded) {
			t.Errorf("it waited out its time: %v", err)
		}
		cure()
		kit.Must(t, env.WaitForReady(t.Context(), web))
	}
}

func TestBuiltInKindsNeedNoReadyCondition(t *testing.T) {
	for name, cluster := range map[string]*shared{"without controllers": stock, "with controllers": nodes} {
		t.Run(name, func(t *testing.T) {
			env, c, ns := cluster.use(t)
			objects := []client.Object{kit.Namespace(ns), kit.CRD("Widget")}
			for _, content := range []string{
				"apiVersion: v1, kind: ConfigMap", "apiVersion: v1, kind: ServiceAccount", "apiVersion: v1, kind: LimitRange", "apiVersion: v1, kind: Endpoints",
				"apiVersion: v1, kind: Secret, type: kubernetes.io/service-account-token, metadata: {annotations: {kubernetes.io/service-account.name: default}}",
				"apiVersion: v1, kind: ResourceQuota, spec: {hard: {pods: 1}}",
				"apiVersion: rbac.authorization.k8s.io/v1, kind: Role", "apiVersion: coordination.k8s.io/v1, kind: Lease",
				"apiVersion: networking.k8s.io/v1, kind: NetworkPolicy",
				"apiVersion: networking.k8s.io/v1, kind: Ingress, spec: {defaultBackend: {service: {name: web, port: {number: 80}}}}",
				"apiVersion: policy/v1, kind: PodDisruptionBudget, spec: {minAvailable: 1}",
				"apiVersion: autoscaling/v2, kind: HorizontalPodAutoscaler, spec: {maxReplicas: 1, scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: web}}",
			} {
				object := &unstructured.Unstructured{}
				kit.Must(t, yaml.Unmarshal([]byte("{"+content+"}"), object))
				object.SetNamespace(ns)
				object.SetName("web")
				objects = append(objects, c.Add(object))
			}
			kit.Must(t, env.WaitForReady(t.Context(), objects...))
			token := &corev1.Secret{ObjectMeta: kit.Meta(ns, "web")}
			if c.WantPresent(token); len(token.Data) > 0 != (cluster == nodes) {
				t.Errorf("the token's Secret has %d entries", len(token.Data))
			}
		})
	}
}
