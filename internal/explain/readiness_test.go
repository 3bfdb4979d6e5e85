package explain

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/meta"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/yaml"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// parse returns an object at generation 2. kind is as in "apps/v1 Deployment".
func parse(t *testing.T, kind, content string) subject {
	apiVersion, name, _ := strings.Cut(kind, " ")
	object := &unstructured.Unstructured{}
	kit.Must(t, yaml.Unmarshal([]byte("{apiVersion: "+apiVersion+", kind: "+name+", metadata: {generation: 2}, "+content+"}"), object))
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	return subjectOf(kube.Kind{GroupVersionResource: resource, Name: name}, object)
}

func TestJudge(t *testing.T) {
	const (
		deployment, statefulSet, job = "apps/v1 Deployment", "apps/v1 StatefulSet", "batch/v1 Job"
		pod, claim, custom           = "v1 Pod", "v1 PersistentVolumeClaim", "example.com/v1 Widget"
		twoReady                     = "status: {observedGeneration: 2, readyReplicas: 2, replicas: 2, "
		stalled                      = "conditions: [{type: Progressing, status: 'False', reason: ProgressDeadlineExceeded}]"
		crd, request                 = "apiextensions.k8s.io/v1 CustomResourceDefinition", "certificates.k8s.io/v1 CertificateSigningRequest"
	)
	for _, test := range []struct {
		kind, content string
		want          verdict
	}{
		{pod, "", verdict{lack: "Pending"}},
		{pod, "status: {phase: Running, conditions: [{type: Ready, status: 'True'}]}", verdict{}},
		{pod, "status: {phase: Succeeded}", verdict{}},
		{pod, "status: {phase: Failed, conditions: [{type: Ready, status: 'True'}]}", verdict{lack: "Failed", final: true}},

		{deployment, "", verdict{lack: "0 of 1 replicas are ready"}},
		{deployment, "spec: {replicas: 2}, " + twoReady + "updatedReplicas: 2}", verdict{}},
		{deployment, "spec: {replicas: 2, paused: true}, " + twoReady + "updatedReplicas: 1}", verdict{lack: "1 of 2 replicas are updated, and it is paused"}},
		{deployment, "spec: {replicas: 1}, " + twoReady + "updatedReplicas: 2}", verdict{lack: "it has 2 replicas, and wants 1"}},
		{deployment, "spec: {replicas: 2, minReadySeconds: 5}, " + twoReady + "updatedReplicas: 2}", verdict{lack: "0 of 2 replicas have been ready for minReadySeconds"}},
		{deployment, "status: {readyReplicas: 1}", verdict{lack: "its status is for generation 0, and its spec is at generation 2", slight: true}},
		{statefulSet, "spec: {replicas: 2, updateStrategy: {rollingUpdate: {partition: 1}}}, " + twoReady + "updatedReplicas: 1}", verdict{}},
		{statefulSet, "spec: {replicas: 2, updateStrategy: {type: OnDelete}}, " + twoReady + "}", verdict{lack: "0 of 2 replicas are updated, and under OnDelete the rest wait to be deleted"}},
		{"apps/v1 ReplicaSet", "spec: {replicas: 2}, " + twoReady + "}", verdict{}},
		{"apps/v1 DaemonSet", "status: {desiredNumberScheduled: 3, numberReady: 2}", verdict{lack: "2 of 3 replicas are ready"}},

		{job, "status: {active: 1}", verdict{lack: "not complete, with 1 active, 0 succeeded and 0 failed pods"}},
		{job, "spec: {suspend: true}", verdict{lack: "not complete, and suspended"}},
		{job, "status: {conditions: [{type: Complete, status: 'True'}]}", verdict{}},
		{job, "status: {conditions: [{type: Failed, status: 'True', reason: Backoff}]}", verdict{lack: "Failed is True: Backoff", final: true}},
		{"batch/v1 CronJob", "", verdict{}},

		{claim, "status: {phase: Pending}", verdict{lack: "Pending, and not bound to a volume"}},
		{claim, "spec: {resources: {requests: {storage: 2Gi}}}, status: {phase: Bound, capacity: {storage: 1Gi}}", verdict{lack: "its volume has not grown from 1Gi to 2Gi"}},
		{"v1 Service", "spec: {type: LoadBalancer}", verdict{lack: "its load balancer has no address"}},

		{custom, "", verdict{lack: "it has no Ready or Available condition", slight: true, untended: true}},
		{custom, "status: {conditions: [{type: Available, status: 'True'}]}", verdict{}},
		{custom, "status: {conditions: [{type: Ready, status: 'False', message: broken}]}", verdict{lack: "Ready is False: broken"}},
		{custom, "status: {observedGeneration: 1, conditions: [{type: Ready, status: 'True'}]}", verdict{
			lack: "Ready is True, but its status is for generation 1, and its spec is at generation 2", slight: true, untended: true,
		}},
		// Argo Rollouts declares the field as a string, and once wrote a hash into it.
		{custom, "status: {observedGeneration: '1', conditions: [{type: Available, status: 'True'}]}", verdict{
			lack: "Available is True, but its status is for generation 1, and its spec is at generation 2", slight: true, untended: true,
		}},
		{custom, "status: {observedGeneration: '2', conditions: [{type: Ready, status: 'True'}]}", verdict{}},
		{custom, "status: {observedGeneration: 7f9c, conditions: [{type: Ready, status: 'True'}]}", verdict{}},
		{custom, "status: {conditions: [{type: Ready, status: 'True', observedGeneration: '1'}]}", verdict{
			lack: "Ready is True, but its status is for generation 1, and its spec is at generation 2", slight: true, untended: true,
		}},
		{custom, "status: {conditions: [{type: Available, status: 'True'}, {type: Ready, status: 'False'}]}", verdict{lack: "Ready is False"}},
		{custom, "status: {conditions: [{type: Available, status: 'True'}, {type: Ready, status: Unknown}]}", verdict{lack: "Ready is Unknown"}},
		{custom, "status: {conditions: [{type: Available, status: 'False'}, {type: Ready, status: 'True'}]}", verdict{}},
		{"gateway.networking.k8s.io/v1 HTTPRoute", "", verdict{lack: "it has no Ready or Available condition", slight: true, untended: true}},

		{pod, "status: {observedGeneration: 1, conditions: [{type: Ready, status: 'True'}]}", verdict{lack: "its status is for generation 1, and its spec is at generation 2", slight: true}},
		// k8s.io/kubectl/pkg/polymorphichelpers/rollout_status.go heeds the deadline only for the current generation.
		{deployment, "status: {observedGeneration: 2, " + stalled + "}", verdict{
			lack: "0 of 1 replicas are ready; Progressing is False: ProgressDeadlineExceeded", final: true, curable: true,
		}},
		{deployment, "status: {observedGeneration: 1, " + stalled + "}", verdict{lack: "0 of 1 replicas are ready"}},
		{claim, "spec: {volumeAttributesClassName: fast}, status: {phase: Bound}", verdict{lack: `its volume does not have the VolumeAttributesClass "fast" yet`}},

		{"v1 ConfigMap", "", verdict{}},
		{"networking.k8s.io/v1 Ingress", "", verdict{}},
		{crd, "status: {conditions: [{type: Established, status: 'True'}]}", verdict{}},
		{crd, "", verdict{lack: "it has no Established condition"}},
		{crd, "status: {conditions: [{type: Established, status: 'True'}, {type: NamesAccepted, status: 'False'}]}", verdict{lack: "NamesAccepted is False"}},
		{"apiregistration.k8s.io/v1 APIService", "status: {conditions: [{type: Available, status: 'False'}]}", verdict{lack: "Available is False"}},
		{"autoscaling/v2 HorizontalPodAutoscaler", "status: {conditions: [{type: AbleToScale, status: 'False'}]}", verdict{lack: "AbleToScale is False"}},
		{"flowcontrol.apiserver.k8s.io/v1 FlowSchema", "status: {conditions: [{type: Dangling, status: 'True'}]}", verdict{lack: "Dangling is True"}},
		{"storage.k8s.io/v1 VolumeAttachment", "status: {attached: false}", verdict{lack: "it is not attached", slight: true}},
		{"resource.k8s.io/v1 ResourceClaim", "status: {allocation: {}}", verdict{}},
		{request, "", verdict{lack: "it has no Approved condition"}},
		{request, "status: {conditions: [{type: Approved, status: 'True'}]}", verdict{lack: "it has no certificate; is its signer running?"}},
		{request, "status: {certificate: AA==, conditions: [{type: Approved, status: 'True'}]}", verdict{}},
		{request, "status: {conditions: [{type: Denied, status: 'True'}]}", verdict{lack: "Denied is True", final: true}},
		{"v1 PersistentVolume", "status: {phase: Available}", verdict{}},
		{"v1 PersistentVolume", "status: {phase: Pending}", verdict{lack: "Pending", slight: true, onlyWith: controllers.VolumeBinder}},
		{"v1 PersistentVolume", "status: {phase: Failed}", verdict{lack: "Failed", final: true}},
		{"v1 ResourceQuota", "spec: {hard: {pods: 1}}", verdict{lack: "its limits are not in force yet", slight: true, onlyWith: controllers.ResourceQuota}},
		{"v1 Secret", "type: kubernetes.io/service-account-token", verdict{lack: "it has no token yet", slight: true, onlyWith: controllers.ServiceAccountToken}},
		{"policy/v1 PodDisruptionBudget", "status: {observedGeneration: 2, conditions: [{type: DisruptionAllowed, status: 'False', reason: InsufficientPods}]}", verdict{}},
		{"policy/v1 PodDisruptionBudget", "status: {conditions: [{type: DisruptionAllowed, status: 'False', reason: SyncFailed}]}", verdict{lack: "DisruptionAllowed is False: SyncFailed"}},
	} {
		if got := judge(parse(t, test.kind, test.content)); got != test.want {
			t.Errorf("%s {%s}: got %+v, want %+v", test.kind, test.content, got, test.want)
		}
	}
}

func clusterWhere(state controllers.State, nodes, foreign bool) Cluster {
	return Cluster{Nodes: nodes, Foreign: foreign, Status: func(name string) controllers.Status { return controllers.Status{Controller: name, State: state} }}
}

func TestCausesThatNeedNoRequest(t *testing.T) {
	const unscheduled = "spec: {schedulerName: " + corev1.DefaultSchedulerName + "}"
	for _, test := range []struct {
		cluster             Cluster
		kind, content, want string
	}{
		{clusterWhere(controllers.Off, false, false), "v1 Pod", unscheduled, "Pending, and not Ready, because there is no scheduler and no kubelet"},
		{clusterWhere(controllers.Dead, true, false), "v1 Pod", unscheduled, "not scheduled, and kube-scheduler is dead"},
		{clusterWhere(controllers.Working, true, false), "v1 Pod", "spec: {schedulerName: own}", `is its scheduler "own" running?`},
		{clusterWhere(controllers.Working, false, true), "v1 Pod", unscheduled, "Pending; not scheduled yet"},
		{
			clusterWhere(controllers.Working, false, true), "v1 Pod",
			"spec: {nodeName: a}, status: {phase: Failed, containerStatuses: [{name: main, state: {terminated: {exitCode: 3}}}]}", `Failed; container "main" exited with code 3`,
		},
		{clusterWhere(controllers.Off, false, false), "apps/v1 Deployment", "", "its controller is off, so set Nodes"},
		{clusterWhere(controllers.Off, true, false), "batch/v1 Job", "", "job-controller is off; add +job"},
		{clusterWhere(controllers.Working, true, false), "batch/v1 Job", "status: {active: 1, ready: 1}", "its pods run until they are told to exit"},
		{clusterWhere(controllers.Off, false, false), "v1 PersistentVolumeClaim", "", "add +storage"},
		{clusterWhere(controllers.Working, true, false), "v1 Service", "spec: {type: LoadBalancer, loadBalancerClass: own}", `its loadBalancerClass "own"`},
	} {
		s := parse(t, test.kind, test.content)
		kit.WantText(t, newDiagnosis(test.cluster).cause(t.Context(), s, judge(s)), test.want)
	}
}

func TestAStartingBinderIsNotBlamedForAMissingClass(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	client, err := kube.NewClient(&rest.Config{Host: server.URL})
	kit.Must(t, err)
	cluster := clusterWhere(controllers.Starting, true, false)
	cluster.Client = client
	s := parse(t, "v1 PersistentVolumeClaim", "spec: {storageClassName: glacier}")
	kit.WantText(t, newDiagnosis(cluster).cause(t.Context(), s, judge(s)), `its StorageClass "glacier" does not exist`)
}
