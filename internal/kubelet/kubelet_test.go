package kubelet_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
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
			spec.InitContainers = append(spec.InitContainers, corev1.Container{Name: word})
		case "sidecar":
			spec.InitContainers = append(spec.InitContainers, corev1.Container{Name: word, RestartPolicy: ptr.To(corev1.ContainerRestartPolicyAlways)})
		case "second":
			spec.Containers = append(spec.Containers, corev1.Container{Name: word})
		case "gate":
			spec.ReadinessGates = []corev1.PodReadinessGate{{ConditionType: "example.com/gate"}}
		case "root":
			spec.SecurityContext, spec.Containers[0].SecurityContext = &corev1.PodSecurityContext{RunAsNonRoot: ptr.To(true)}, &corev1.SecurityContext{RunAsUser: ptr.To[int64](0)}
		case "deadline":
			spec.ActiveDeadlineSeconds = ptr.To[int64](1)
		}
	}
	return r
}

// do makes one change, and lets the kubelet take one step.
func (r *rig) do(change string) {
	switch what, value, _ := strings.Cut(change, "="); what {
	case "pod":
		r.pod.Annotations[kubelet.StateAnnotation] = value
	case "namespace":
		r.namespace[kubelet.StateAnnotation] = value
	case "no-volume":
		r.missing.Volumes = []string{"no volume"}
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
	in := kubelet.Inputs{Wish: kubelet.WishFor(r.pod, r.namespace), PodIPs: []string{"pod"}, HostIPs: []string{"host"}, Now: r.now}
	if kubelet.MayStart(r.pod, in.State) {
		in.Missing = r.missing
	}
	outcome := kubelet.Next(r.pod, in)
	r.pod.Status, r.pod.Annotations = outcome.Status, outcome.Annotations
}

// String is much as kubectl would show the pod: "+" for ready, the restarts after "x", and the last exit in brackets.
func (r *rig) String() string {
	status := r.pod.Status
	ready := kubelet.Condition(status, corev1.PodReady)
	words := []string{string(status.Phase), cmp.Or(ready.Reason, string(ready.Status))}
	for _, c := range append(status.InitContainerStatuses, status.ContainerStatuses...) {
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
		{"Always", "pod=nonsense", "Running True running+"},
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
	for range 3000 {
		shape := pick("Always OnFailure Never") + " " + pick("init -") + " " + pick("sidecar -") + " " + pick("second -") + " " + pick("gate -")
		r, changes := newRig(shape), ""
		for range 6 {
			state := pick("Ready Pending Unready CrashLoopBackOff ImagePullBackOff Exited:0 Exited:1")
			change := pick("pod=" + state + " namespace=" + state + " no-volume no-config=app no-config=sidecar supply open image=app:2 start delete")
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
		r.pod.OwnerReferences = []metav1.OwnerReference{{Kind: "Job", Controller: ptr.To(true)}}
		r.do(change)
		for _, c := range append(r.pod.Status.InitContainerStatuses, r.pod.Status.ContainerStatuses...) {
			if got := r.now.Sub(c.State.Terminated.FinishedAt.Time); got != want {
				t.Errorf("after %s, %s ended %s ago, want %s", change, c.Name, got, want)
			}
		}
	}
}

func TestParseState(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	for range 500 {
		states := []kubelet.State{kubelet.Ready, kubelet.Pending, kubelet.Unready, kubelet.Crashing, kubelet.NoImage, kubelet.Manual, kubelet.Exited(random.Int32N(256))}
		want, typed := states[random.IntN(len(states))], ""
		for _, letter := range want {
			typed += []string{strings.ToLower(string(letter)), strings.ToUpper(string(letter))}[random.IntN(2)]
		}
		if got, err := kubelet.ParseState(" " + strings.Replace(typed, ":", ": ", 1) + "\r\n"); got != want || err != nil {
			t.Fatalf("%q: got %q, %v", typed, got, err)
		}
	}
	for _, text := range []string{"", "Running", "Exited", "Exited:", "Exited:-1", "Exited:256", "Exited:1x", "1"} {
		_, err := kubelet.ParseState(text)
		kit.WantError(t, err, fmt.Sprintf("%q", text), "ImagePullBackOff", "0 to 255")
	}
}

func TestFindMissing(t *testing.T) {
	named := corev1.LocalObjectReference{Name: "x"}
	items, optional := []corev1.KeyToPath{{Key: "k"}}, ptr.To(true)
	variable := func(from corev1.EnvVarSource) func(*corev1.PodSpec) {
		return func(spec *corev1.PodSpec) { spec.Containers[0].Env = []corev1.EnvVar{{ValueFrom: &from}} }
	}
	every := func(from corev1.EnvFromSource) func(*corev1.PodSpec) {
		return func(spec *corev1.PodSpec) { spec.Containers[0].EnvFrom = []corev1.EnvFromSource{from} }
	}
	volume := func(source corev1.VolumeSource) func(*corev1.PodSpec) {
		return func(spec *corev1.PodSpec) { kit.Mount(spec, "v", source) }
	}
	projected := func(source corev1.VolumeProjection) func(*corev1.PodSpec) {
		return volume(corev1.VolumeSource{Projected: &corev1.ProjectedVolumeSource{Sources: []corev1.VolumeProjection{source}}})
	}
	for i, test := range []struct {
		refer         func(*corev1.PodSpec)
		absent, empty string
	}{
		{variable(corev1.EnvVarSource{SecretKeyRef: &corev1.SecretKeySelector{LocalObjectReference: named, Key: "k"}}), `secret "x" not found`, "couldn't find key k in Secret shop/x"},
		{variable(corev1.EnvVarSource{ConfigMapKeyRef: &corev1.ConfigMapKeySelector{LocalObjectReference: named, Key: "k"}}), `configmap "x" not found`, "key k in ConfigMap shop/x"},
		{variable(corev1.EnvVarSource{SecretKeyRef: &corev1.SecretKeySelector{LocalObjectReference: named, Key: "k", Optional: optional}}), "", ""},
		{every(corev1.EnvFromSource{SecretRef: &corev1.SecretEnvSource{LocalObjectReference: named}}), `secret "x"`, ""},
		{every(corev1.EnvFromSource{ConfigMapRef: &corev1.ConfigMapEnvSource{LocalObjectReference: named}}), `configmap "x"`, ""},
		{volume(corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "x", Items: items}}), `volume "v" : secret "x"`, "non-existent secret key: k"},
		{volume(corev1.VolumeSource{ConfigMap: &corev1.ConfigMapVolumeSource{LocalObjectReference: named, Items: items}}), `configmap "x"`, "non-existent config key: k"},
		{volume(corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "x", Items: items, Optional: optional}}), "", ""},
		{volume(corev1.VolumeSource{Ephemeral: &corev1.EphemeralVolumeSource{}}), `persistentvolumeclaim "web-v"`, ""},
		{projected(corev1.VolumeProjection{Secret: &corev1.SecretProjection{LocalObjectReference: named, Items: items}}), `secret "x"`, "secret key: k"},
		{projected(corev1.VolumeProjection{ConfigMap: &corev1.ConfigMapProjection{LocalObjectReference: named}}), `configmap "x"`, ""},
		{func(spec *corev1.PodSpec) {
			spec.Volumes = []corev1.Volume{{Name: "unmounted", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "x"}}}}
		}, "", ""},
	} {
		pod := kit.Pod("shop", "web")
		test.refer(&pod.Spec)
		empty, whole := kubelet.Found{}, kubelet.Found{}
		for _, reference := range kubelet.References(pod) {
			empty[reference], whole[reference] = kubelet.Keys{}, kubelet.Keys{Plain: []string{"k"}}
			if len(pod.Spec.Volumes) == 0 {
				empty[reference] = kubelet.Keys{Binary: []string{"k"}}
			}
		}
		for j, found := range []kubelet.Found{nil, empty, whole} {
			missing, want := kubelet.FindMissing(pod, found), []string{test.absent, test.empty, ""}[j]
			if got := strings.Join(missing.Volumes, "") + missing.Config["app"]; !strings.Contains(got, want) || want == "" && got != "" {
				t.Errorf("case %d, with %v: got %q, want %q", i, found, got, want)
			}
		}
	}
}
