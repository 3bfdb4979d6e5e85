package kubelet_test

import (
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/yaml"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func messages(missing kubelet.Missing) (text string) {
	for _, warning := range missing.Sandbox {
		text += warning.Reason + ": " + warning.Message
	}
	return text + missing.Config["app"]
}

// podWith returns a pod with the fields in content, and the container "app" unless content has containers.
func podWith(t *testing.T, content string) *corev1.Pod {
	pod := kit.Pod("shop", "web")
	kit.Must(t, yaml.UnmarshalStrict([]byte("{"+content+"}"), pod))
	return pod
}

func wantPart(t *testing.T, subject, got, want string) {
	t.Helper()
	if !strings.Contains(got, want) || want == "" && got != "" {
		t.Errorf("%s: got %q, want %q", subject, got, want)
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
		{func(spec *corev1.PodSpec) { spec.ServiceAccountName = "x" }, `serviceaccounts "x" not found`, ""},
		{func(spec *corev1.PodSpec) { spec.ServiceAccountName = "default" }, "", ""},
		{func(spec *corev1.PodSpec) {
			spec.Volumes = []corev1.Volume{{Name: "unmounted", VolumeSource: corev1.VolumeSource{Secret: &corev1.SecretVolumeSource{SecretName: "x"}}}}
		}, "", ""},
	} {
		pod := kit.Pod("shop", "web")
		test.refer(&pod.Spec)
		empty, whole := kubelet.Found{}, kubelet.Found{}
		for _, reference := range kubelet.References(pod) {
			empty[reference], whole[reference] = kubelet.Content{}, kubelet.Content{Keys: []string{"k"}}
			if len(pod.Spec.Volumes) == 0 {
				empty[reference] = kubelet.Content{BinaryKeys: []string{"k"}}
			}
		}
		for j, found := range []kubelet.Found{nil, empty, whole} {
			missing, want := kubelet.FindMissing(pod, found), []string{test.absent, test.empty, ""}[j]
			if got := messages(missing); !strings.Contains(got, want) || want == "" && got != "" {
				t.Errorf("case %d, with %v: got %q, want %q", i, found, got, want)
			}
		}
	}
}

func TestFaultsInThePodsOwnSpec(t *testing.T) {
	const (
		subPath = "volumeMounts: [{name: v, subPathExpr: '$(A)/$$(B)'}]"
		claimed = "volumes: [{name: v, persistentVolumeClaim: {claimName: "
	)
	found := kubelet.Found{
		{Kind: kubelet.ConfigMapKind, Name: "has-a"}: {Keys: []string{"A"}},
		{Kind: kubelet.ClaimKind, Name: "files"}:     {Claim: &corev1.PersistentVolumeClaim{}},
		{Kind: kubelet.ClaimKind, Name: "block"}: {Claim: &corev1.PersistentVolumeClaim{
			Spec: corev1.PersistentVolumeClaimSpec{VolumeMode: ptr.To(corev1.PersistentVolumeBlock)},
		}},
	}
	for _, test := range []struct{ spec, want string }{
		// pkg/kubelet/container/helpers.go, ExpandContainerVolumeMounts.
		{"containers: [{name: app, " + subPath + "}]", "missing value for A"},
		{"containers: [{name: app, env: [{name: A}], " + subPath + "}]", "missing value for A"},
		{"containers: [{name: app, env: [{name: A, value: a}], " + subPath + "}]", ""},
		{"containers: [{name: app, envFrom: [{configMapRef: {name: has-a}}], " + subPath + "}]", ""},
		{"containers: [{name: app, envFrom: [{prefix: X, configMapRef: {name: has-a}}], " + subPath + "}]", "missing value for A"},
		// pkg/api/v1/resource/helpers.go, findContainerInPod.
		{"containers: [{name: app, env: [{valueFrom: {resourceFieldRef: {containerName: other}}}]}]", "container other not found"},
		{"containers: [{name: app, env: [{valueFrom: {resourceFieldRef: {containerName: app}}}]}]", ""},
		{"containers: [{volumeMounts: [{name: v}]}], volumes: [{name: v, downwardAPI: {items: [{resourceFieldRef: {containerName: other}}]}}]", `"v" : container other not found`},
		// pkg/kubelet/util/util.go, GetNodenameForKernel.
		{"setHostnameAsFQDN: true, subdomain: " + strings.Repeat("s", 38), "FailedCreatePodSandBox: Failed to create pod sandbox: failed to construct FQDN"},
		{"setHostnameAsFQDN: true, subdomain: " + strings.Repeat("s", 37), ""},
		{"subdomain: " + strings.Repeat("s", 38), ""},
		// pkg/kubelet/volumemanager/populator/desired_state_of_world_populator.go, createVolumeSpec.
		{"containers: [{volumeMounts: [{name: v}]}], " + claimed + "block}}]", "has volumeMode Block, but is specified in volumeMounts"},
		{"containers: [{volumeDevices: [{name: v}]}], " + claimed + "files}}]", "has volumeMode Filesystem, but is specified in volumeDevices"},
		{"containers: [{volumeDevices: [{name: v}]}], " + claimed + "block}}]", ""},
	} {
		wantPart(t, test.spec, messages(kubelet.FindMissing(podWith(t, "spec: {"+test.spec+"}"), found)), test.want)
	}
}
