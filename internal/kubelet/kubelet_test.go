package kubelet_test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A rig is a pod, and the world around it.
type rig struct {
	pod       *corev1.Pod
	namespace map[string]string
	missing   kubelet.Missing
	now       metav1.Time
}

// newRig takes a restart policy, and words such as "init" and "gate" for what the pod has besides.
func newRig(shape string) *rig {
	words := strings.Fields(shape)
	r := &rig{pod: kit.Pod("shop", "web"), now: metav1.Unix(1e9, 0)}
	spec := &r.pod.Spec
	spec.RestartPolicy, r.pod.Annotations, r.namespace = corev1.RestartPolicy(words[0]), map[string]string{}, map[string]string{}
	for _, word := range words[1:] {
		switch word {
		case "init":
			spec.InitContainers = append(spec.InitContainers, corev1.Container{Name: word, Image: word})
		case "sidecar":
			spec.InitContainers = append(spec.InitContainers, corev1.Container{Name: word, Image: word, RestartPolicy: ptr.To(corev1.ContainerRestartPolicyAlways)})
		case "second":
			spec.Containers = append(spec.Containers, corev1.Container{Name: word, Image: word})
		case "gate":
			spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "example.com/gate"}}
		case "root":
			spec.SecurityContext, spec.Containers[0].SecurityContext = &corev1.PodSecurityContext{RunAsNonRoot: ptr.To(true)}, &corev1.SecurityContext{RunAsUser: ptr.To[int64](0)}
		case "never-pull":
			spec.Containers[0].ImagePullPolicy = corev1.PullNever
		case "probe", "startup":
			probe := &corev1.Probe{ProbeHandler: corev1.ProbeHandler{HTTPGet: &corev1.HTTPGetAction{Port: intstr.FromString("http")}}}
			*map[string]**corev1.Probe{"probe": &spec.Containers[0].ReadinessProbe, "startup": &spec.Containers[0].StartupProbe}[word] = probe
		case "port":
			spec.Containers[0].Ports = []corev1.ContainerPort{{Name: "http"}}
		case "memory-restarts":
			spec.Containers[0].ResizePolicy = []corev1.ContainerResizePolicy{{ResourceName: corev1.ResourceMemory, RestartPolicy: corev1.RestartContainer}}
		case "all-on-42":
			spec.Containers[0].RestartPolicyRules = []corev1.ContainerRestartRule{{
				Action: "RestartAllContainers", ExitCodes: &corev1.ContainerRestartRuleOnExitCodes{Operator: "In", Values: []int32{42}},
			}}
		case "deadline":
			spec.ActiveDeadlineSeconds = ptr.To[int64](1)
		}
	}
	return r
}

func rulesIn(annotations map[string]string) kubelet.Rules {
	rules, _ := kubelet.ParseRules(annotations[kubelet.StateAnnotation])
	return rules
}

// set does what SetPodState does.
func set(annotations map[string]string, text string) {
	added := rulesIn(map[string]string{kubelet.StateAnnotation: text})
	annotations[kubelet.StateAnnotation] = rulesIn(annotations).With(added...).String()
}

// do makes one change, and lets the kubelet take one step.
func (r *rig) do(change string) {
	switch what, value, _ := strings.Cut(change, "="); what {
	case "pod":
		set(r.pod.Annotations, value)
	case "namespace":
		set(r.namespace, value)
	case "cpu", "memory":
		r.pod.Spec.Containers[0].Resources.Limits = corev1.ResourceList{corev1.ResourceName(what): resource.MustParse(value)}
	case "debug":
		r.pod.Spec.EphemeralContainers = []corev1.EphemeralContainer{{EphemeralContainerCommon: corev1.EphemeralContainerCommon{Name: what, Image: what}}}
	case "no-volume":
		r.missing.Sandbox = []kubelet.Warning{{Reason: "FailedMount"}}
	case "no-config":
		r.missing.Config = map[string]string{value: "no config"}
	case "supply":
		r.missing = kubelet.Missing{}
	case "open":
		r.pod.Status.Conditions = append(r.pod.Status.Conditions, corev1.PodCondition{Type: "example.com/gate", Status: corev1.ConditionTrue})
	case "image":
		r.pod.Spec.Containers[0].Image = value
	case "delete":
		r.pod.DeletionTimestamp = &r.now
	}
	r.now = metav1.NewTime(r.now.Add(time.Second))
	in := kubelet.Inputs{Wish: kubelet.Wish{Own: rulesIn(r.pod.Annotations), OfNamespace: rulesIn(r.namespace)}, PodIPs: []string{"pod"}, HostIPs: []string{"host"}, Now: r.now}
	if kubelet.MayStart(r.pod, in.Wish) {
		in.Missing = kubelet.FindMissing(r.pod, nil)
		in.Missing.Sandbox = r.missing.Sandbox
		maps.Copy(in.Missing.Config, r.missing.Config)
	}
	outcome := kubelet.Next(r.pod, in)
	r.pod.Status, r.pod.Annotations = outcome.Status, outcome.Annotations
}

// String is much as kubectl would show the pod: "+" for ready, the restarts after "x", and the last exit in brackets.
func (r *rig) String() string {
	status := r.pod.Status
	ready := kubelet.Condition(status, corev1.PodReady)
	words := []string{string(status.Phase), cmp.Or(ready.Reason, string(ready.Status))}
	for _, c := range slices.Concat(status.InitContainerStatuses, status.ContainerStatuses, status.EphemeralContainerStatuses) {
		word := "running"
		if c.State.Waiting != nil {
			word = c.State.Waiting.Reason
		} else if c.State.Terminated != nil {
			word = fmt.Sprint("exit", c.State.Terminated.ExitCode)
		}
		if c.Ready {
			word += "+"
		}
		if c.RestartCount > 0 {
			word += fmt.Sprintf("x%d(%d)", c.RestartCount, c.LastTerminationState.Terminated.ExitCode)
		}
		words = append(words, word)
	}
	return strings.TrimSpace(strings.Join(words, " "))
}

func TestNext(t *testing.T) {
	for _, test := range []struct{ shape, changes, want string }{
		{"Always", "start", "Running True running+"},
		{"Always init sidecar", "start", "Running True exit0+ running+ running+"},
		{"Always", "pod=Manual", ""},
		{"Always", "pod=Pending", "Pending ContainersNotReady ContainerCreating"},
		{"Always init", "pod=Pending", "Pending ContainersNotReady PodInitializing PodInitializing"},
		{"Always init", "namespace=ImagePullBackOff", "Pending ContainersNotReady exit0+ ImagePullBackOff"},
		{"Always", "namespace=ImagePullBackOff pod=Ready", "Running True running+"},
		{"Always", "start namespace=ImagePullBackOff", "Running True running+"},
		{"Always", "namespace=Unready namespace=Pending", "Running ContainersNotReady running"},
		{"Always sidecar", "pod=Unready", "Running ContainersNotReady running+ running"},
		{"Always", "pod=CrashLoopBackOff wait", "Running ContainersNotReady CrashLoopBackOffx1(1)"},
		{"Always", "pod=CrashLoopBackOff pod=Ready", "Running True running+x2(1)"},
		{"Never", "namespace=CrashLoopBackOff", "Running True running+"},

		{"Always", "start pod=Exited:0 wait", "Running True running+x1(0)"},
		{"Always", "pod=Exited:3 pod=Exited:3", "Running True running+x2(3)"},
		{"Always", "namespace=Exited:3 wait wait", "Running True running+x1(3)"},
		{"Always", "pod=Exited:1 namespace=Exited:1 namespace=Ready namespace=Exited:1", "Running True running+x3(1)"},
		{"Always", "namespace=Exited:0 pod=Exited:137 wait", "Running True running+x2(137)"},
		{"OnFailure", "pod=Exited:2 pod=Exited:0", "Succeeded PodCompleted exit0x1(2)"},
		{"OnFailure", "pod=Exited:2 namespace=Exited:0", "Succeeded PodCompleted exit0x1(2)"},
		{"Never init sidecar", "pod=Exited:0", "Succeeded PodCompleted exit0+ exit0 exit0"},
		{"Never", "start pod=Exited:137 pod=Ready", "Failed PodFailed exit137"},
		{"Always", "start image=app:2", "Running True running+x1(0)"},
		{"Never deadline", "start wait", "Failed PodFailed exit143"},

		{"Always root", "start", "Pending ContainersNotReady CreateContainerConfigError"},
		{"Always", "start no-config=app image=app:2", "Running ContainersNotReady CreateContainerConfigError"},
		{"Always gate", "start", "Running ReadinessGatesNotReady running+"},
		{"Always gate", "start open", "Running True running+"},
		{"Always", "no-volume", "Pending ContainersNotReady ContainerCreating"},
		{"Always", "no-volume supply", "Running True running+"},
		{"Always", "start no-volume no-config=app", "Running True running+"},
		{"Always second", "no-config=app", "Pending ContainersNotReady CreateContainerConfigError running+"},
		{"Always init sidecar", "no-config=init", "Pending ContainersNotReady CreateContainerConfigError PodInitializing PodInitializing"},
		{"Never second", "no-config=app pod=Exited:0 supply", "Succeeded PodCompleted exit0 exit0"},
		{"Always", "start no-config=app pod=Exited:1", "Running ContainersNotReady CreateContainerConfigError"},

		{"Always sidecar", "start delete", "Succeeded PodCompleted exit0 exit0"},
		{"Never", "start delete", "Failed PodFailed exit143"},
		{"Always", "pod=Pending delete", "Failed PodFailed exit137"},
		{"Always", "pod=CrashLoopBackOff delete", "Failed PodFailed exit1x1(1)"},
		{"Always", "start pod=Manual delete", "Running True running+"},
		// pkg/kubelet/status/status_manager.go, TerminatePod: a container whose turn never came goes on waiting.
		{"Always init", "pod=Pending delete", "Failed PodFailed PodInitializing PodInitializing"},

		// pkg/kubelet/images/image_manager.go, EnsureImageExists.
		{"Always", "image=/app:1.0", "Pending ContainersNotReady InvalidImageName"},
		{"Always", "image=postgres:", "Pending ContainersNotReady InvalidImageName"},
		{"Always", "image=Shop/App", "Pending ContainersNotReady InvalidImageName"},
		{"Always", "image=app@sha256:abc", "Pending ContainersNotReady InvalidImageName"},
		{"Always", "image=app@sha512:" + strings.Repeat("0", 128), "Running True running+"},
		{"Always", "start image=postgres:", "Running ContainersNotReady InvalidImageName"},
		{"Always", "start image=postgres: image=postgres", "Running True running+x1(0)"},
		{"Always never-pull", "pod=ImagePullBackOff", "Pending ContainersNotReady ErrImageNeverPull"},
		// pkg/probe/util.go, ResolveContainerPort.
		{"Always probe", "start", "Running ContainersNotReady running"},
		{"Always startup", "start", "Running ContainersNotReady running"},
		{"Always probe startup port", "start", "Running True running+"},
		// pkg/kubelet/kuberuntime/kuberuntime_manager.go, computePodResizeAction and computePodActions.
		{"Always memory-restarts", "memory=1Gi memory=2Gi wait", "Running True running+x1(0)"},
		{"Always memory-restarts", "cpu=1 cpu=2", "Running True running+"},
		{"Always", "memory=1Gi memory=2Gi", "Running True running+"},
		{"Always", "start debug", "Running True running+ running"},
		{"Always", "start debug pod=Exited:2,container=debug", "Running True running+ exit2"},
		{"Never init second all-on-42", "start pod=Exited:42,container=app", "Running True exit0+x1(0) running+x1(42) running+x1(137)"},
		{"Never init second all-on-42", "start pod=Exited:1,container=app", "Running ContainersNotReady exit0+ exit1 running+"},

		// pkg/kubelet/kubelet_pods.go, getPhase.
		{"Never init", "pod=Exited:1,container=init", "Failed PodFailed exit1 PodInitializing"},
		{"Never init", "namespace=CrashLoopBackOff,container=init", "Failed PodFailed exit1 PodInitializing"},
		{"Always init", "pod=Exited:1,container=init wait", "Running True exit0+x1(1) running+"},
		{"Always init", "pod=Exited:0,container=init wait", "Running True exit0+ running+"},
		{"Always init", "pod=CrashLoopBackOff,container=init", "Pending ContainersNotReady CrashLoopBackOffx1(1) PodInitializing"},
		{"Always init", "pod=CrashLoopBackOff,container=init pod=Ready", "Running True exit0+x2(1) running+"},
		{"Always init", "pod=Unready,container=init", "Pending ContainersNotReady running PodInitializing"},
		{"Always init", "start namespace=CrashLoopBackOff,container=init", "Running True exit0+ running+"},
		{"Always init", "namespace=Pending pod=Ready,container=init", "Pending ContainersNotReady exit0+ PodInitializing"},
		{"Always sidecar", "pod=CrashLoopBackOff,container=sidecar", "Pending ContainersNotReady CrashLoopBackOffx1(1) PodInitializing"},
		{"Never sidecar", "start pod=CrashLoopBackOff,container=sidecar", "Running ContainersNotReady CrashLoopBackOffx1(1) running+"},
		{"Never sidecar", "start pod=OOMKilled,container=sidecar wait", "Running True running+x1(137) running+"},
		{"Never", "start pod=OOMKilled", "Failed PodFailed exit137"},
		{"Always", "namespace=OOMKilled wait", "Running True running+x1(137)"},
		{"Always second", "namespace=Exited:1,container=app namespace=Exited:2,container=second wait", "Running True running+x1(1) running+x1(2)"},

		{"Always init", "namespace=ImagePullBackOff,image=docker.io/library/init:latest", "Pending ContainersNotReady ImagePullBackOff PodInitializing"},
		{"Always", "namespace=ImagePullBackOff,image=app:2", "Running True running+"},
		{"Always", "namespace=ImagePullBackOff,image=app:2 image=app:2", "Running ContainersNotReady ImagePullBackOff"},
		{"Always", "namespace=ImagePullBackOff,image=app:2 image=app:2 image=app:1", "Running True running+x1(0)"},
		{"Always second", "namespace=ImagePullBackOff,image=second namespace=Exited:0", "Pending ContainersNotReady running+x1(0) ImagePullBackOff"},
		{"Always", "start namespace=ImagePullBackOff,image=app:1 namespace=Unready", "Running ContainersNotReady running"},
		{"Always", "pod=Unready,container=app pod=Manual delete", "Running ContainersNotReady running"},
		{"Always second", "pod=Unready pod=Ready,container=app", "Running ContainersNotReady running+ running"},
		{"Always second", "pod=Unready,image=app:1 pod=CrashLoopBackOff,container=app", "Running ContainersNotReady CrashLoopBackOffx1(1) running+"},
		{"Always second", "pod=Unready,image=app:1,container=second", "Running True running+ running+"},
	} {
		r := newRig(test.shape)
		for change := range strings.FieldsSeq(test.changes) {
			r.do(change)
		}
		if got := r.String(); got != test.want {
			t.Errorf("%s, after %s:\n got %s\nwant %s", test.shape, test.changes, got, test.want)
		}
	}
}

// A status that kept changing would keep the kubelet writing.
func TestOneStepSettlesAnyChange(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(words string) string {
		all := strings.Fields(words)
		return all[random.IntN(len(all))]
	}
	for range 2000 {
		shape := pick("Always OnFailure Never") + " " + pick("init -") + " " + pick("sidecar -") + " " + pick("second -") + " " + pick("gate -") + " " + pick("all-on-42 -")
		r, changes := newRig(shape), ""
		for range 6 {
			state := pick("Ready Pending Unready CrashLoopBackOff ImagePullBackOff Exited:0 Exited:1 Exited:42")
			state += strings.TrimPrefix(pick("- - ,container=init ,container=sidecar ,container=second ,image=app:1 ,image=app:2"), "-")
			change := pick("pod=" + state + " namespace=" + state + " no-volume no-config=app no-config=sidecar supply open image=app:2 image=app: debug start delete")
			before, own := r.pod.DeepCopy(), r.pod.Annotations[kubelet.StateAnnotation]
			changes += " " + change
			// Once its own exit is spent, a pod takes one more step, into its namespace's state.
			if r.do(change); strings.Contains(own+change, "Exited") {
				r.do("wait")
			}
			settled := r.pod.Status.DeepCopy()
			if r.do("wait"); !equality.Semantic.DeepEqual(*settled, r.pod.Status) {
				t.Fatalf("%s, after%s: it went on changing, to %s", shape, changes, r)
			}
			if kubelet.Finished(before) && before.Status.Phase != settled.Phase || before.Status.Phase == corev1.PodRunning && settled.Phase == corev1.PodPending {
				t.Fatalf("%s, after%s: it went back from %s to %s", shape, changes, before.Status.Phase, r)
			}
		}
	}
}

func TestOnlyAJobsFailureIsBackdated(t *testing.T) {
	for change, want := range map[string]time.Duration{"pod=Exited:1": 10 * time.Minute, "delete": 10 * time.Minute, "pod=Exited:0": 0} {
		r := newRig("Never sidecar")
		r.pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: "batch/v1", Kind: "Job", Controller: ptr.To(true)}}
		r.do("start")
		r.do(change)
		for _, c := range append(r.pod.Status.InitContainerStatuses, r.pod.Status.ContainerStatuses...) {
			if got := r.now.Sub(c.State.Terminated.FinishedAt.Time); got != want {
				t.Errorf("after %s, %s ended %s ago, want %s", change, c.Name, got, want)
			}
		}
	}
}

// pkg/controller/job/backoff_utils.go, getFinishedTime.
func TestAJobsFailedInitContainerBackdatesItsReadyCondition(t *testing.T) {
	for apiVersion, want := range map[string]time.Duration{"batch/v1": 10 * time.Minute, "batch.volcano.sh/v1alpha1": 0} {
		r := newRig("Never init")
		r.pod.OwnerReferences = []metav1.OwnerReference{{APIVersion: apiVersion, Kind: "Job", Controller: ptr.To(true)}}
		r.do("pod=Exited:1,container=init")
		if got := r.now.Sub(kubelet.Condition(r.pod.Status, corev1.PodReady).LastTransitionTime.Time); got != want {
			t.Errorf("the pod of a %s Job became unready %s ago, want %s", apiVersion, got, want)
		}
	}
}

func TestWhereAMessageGoes(t *testing.T) {
	for state, want := range map[string]string{
		"Pending":          `"waiting":{"reason":"ContainerCreating","message":"why"}`,
		"ImagePullBackOff": `"waiting":{"reason":"ImagePullBackOff","message":"why"}`,
		"CrashLoopBackOff": `"lastState":{"terminated":{"exitCode":1,"reason":"Error","message":"why"`,
		"Exited:0":         `"lastState":{"terminated":{"exitCode":0,"reason":"Completed","message":"why"`,
		"OOMKilled":        `"lastState":{"terminated":{"exitCode":137,"reason":"OOMKilled","message":"why"`,
	} {
		r := newRig("Always")
		r.do("pod=" + state + ",message=why")
		status, err := json.Marshal(r.pod.Status.ContainerStatuses[0])
		kit.Must(t, err)
		kit.WantText(t, string(status), want)
	}
}
