package kcmenv_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/utils/ptr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

const volumeState = "kcmenv/volume-state"

func grow(c kit.Client, claim *corev1.PersistentVolumeClaim, size string) {
	c.Merge(claim, `{"spec":{"resources":{"requests":{"storage":"`+size+`"}}}}`)
}

// showClaim returns a claim's capacity and conditions. It leaves out Unused, which Kubernetes 1.37 adds.
func showClaim(claim *corev1.PersistentVolumeClaim) string {
	shown := claim.Status.Capacity.Storage().String()
	for _, condition := range claim.Status.Conditions {
		shown += " " + string(condition.Type)
	}
	return strings.Replace(shown, " Unused", "", 1)
}

func awaitClaim(t *testing.T, c kit.Client, claim *corev1.PersistentVolumeClaim, want string) {
	t.Helper()
	kit.Eventually(t, func() error {
		now := kit.Claim(claim.Namespace, claim.Name)
		c.WantPresent(now)
		return kit.Unless(showClaim(now) == want, "the claim is %q, want %q", showClaim(now), want)
	})
}

// The external-resizer's pkg/controller/resize_status.go, and Kubernetes' pkg/volume/util/resize_util.go.
func TestAClaimGrowsInStages(t *testing.T) {
	env, c, ns := nodes.use(t)
	claim := kit.Claim(ns, "data")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(claim), c.Add(podWithClaim(ns, "db", "data"))))
	grow(c, claim, "2Gi")
	events, err := kubernetes.NewForConfigOrDie(env.Config).CoreV1().PersistentVolumeClaims(ns).Watch(t.Context(), metav1.ListOptions{ResourceVersion: claim.ResourceVersion})
	kit.Must(t, err)
	defer events.Stop()
	var shown, stages []string
	for !slices.Contains(shown, "2Gi") {
		claim = (<-events.ResultChan()).Object.(*corev1.PersistentVolumeClaim)
		shown = append(shown, showClaim(claim))
		stages = append(stages, string(claim.Status.AllocatedResourceStatuses[corev1.ResourceStorage]))
	}
	kit.WantText(t, strings.Join(slices.Compact(shown), ", "), "1Gi Resizing, 1Gi Resizing FileSystemResizePending, 2Gi")
	if realMinor(t) >= 32 {
		kit.WantText(t, fmt.Sprint(slices.Compact(stages)), "ControllerResizeInProgress NodeResizePending NodeResizeInProgress ]")
	}
	if unused := strings.Contains(fmt.Sprint(claim.Status.Conditions), "Unused"); unused != (realMinor(t) >= 37) {
		t.Errorf("got the conditions %v", claim.Status.Conditions)
	}
}

func TestAStateHoldsOrFailsEachStageOfAClaim(t *testing.T) {
	env, c, ns := nodes.use(t)
	claim := kit.Claim(ns, "data")
	annotate(c, kit.Namespace(ns), volumeState, "pending")
	awaitUnready(t, env, c.Add(claim), "held in the state Pending by its namespace's annotation "+volumeState)
	annotate(c, claim, volumeState, "ProvisioningFailed")
	c.AwaitWarning(claim, "ProvisioningFailed", `failed to provision volume with StorageClass "standard"`)
	annotate(c, claim, volumeState, "Resizing")
	kit.Must(t, env.WaitForReady(t.Context(), claim))

	grow(c, claim, "900Pi")
	awaitClaim(t, c, claim, "1Gi Resizing")
	annotate(c, claim, volumeState, "ResizeFailed")
	awaitClaim(t, c, claim, "1Gi Resizing ControllerResizeError")
	c.AwaitWarning(claim, "VolumeResizeFailed")
	awaitUnready(t, env, claim, "has not grown from 1Gi to 900Pi; held in the state ResizeFailed by its annotation")
	annotate(c, claim, volumeState, "Redy")
	c.AwaitWarning(claim, "InvalidAnnotation", `"Redy" is not a volume state`)
	annotate(c, claim, volumeState, "FileSystemResizePending")
	awaitClaim(t, c, claim, "1Gi Resizing FileSystemResizePending")
	volume := &corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}
	if c.WantPresent(volume); volume.Spec.Capacity.Storage().String() != "900Pi" {
		t.Errorf("the volume has %s", volume.Spec.Capacity.Storage())
	}
	annotate(c, claim, volumeState, "ResizeFailed")
	awaitClaim(t, c, claim, "1Gi Resizing FileSystemResizePending NodeResizeError")
	annotate(c, claim, volumeState, "Ready")
	awaitClaim(t, c, claim, "900Pi")
}

// pkg/volume/util/operationexecutor/node_expander.go runs only for a pod's volume.
func TestAFileSystemGrowsOnlyWhileItIsMounted(t *testing.T) {
	env, c := spareNodes.take(t)
	const ns = "default"
	claim, pod := kit.Claim(ns, "data"), podWithClaim(ns, "db", "data")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(claim), c.Add(pod)))
	kit.Must(t, env.DeleteAndWait(t.Context(), pod))
	grow(c, claim, "2Gi")
	awaitUnready(t, env, claim, "Waiting for user to (re-)start a pod")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(bound(podWithClaim(ns, "db", "data"), "node-1")), claim))

	kit.Must(t, env.SetNodeReady(t.Context(), "node-1", false))
	grow(c, claim, "3Gi")
	kcmtest.Settle(t, env)
	awaitClaim(t, c, claim, "2Gi Resizing FileSystemResizePending")
	kit.Must(t, env.SetNodeReady(t.Context(), "node-1", true))
	awaitClaim(t, c, claim, "3Gi")
}

// pkg/controller/volume/attachdetach/reconciler/reconciler.go, reportMultiAttachError.
func TestADiskIsOnOneNodeAtATime(t *testing.T) {
	env, c, ns := nodes.use(t)
	disk, shared := kit.Claim(ns, "disk"), kit.Claim(ns, "shared")
	shared.Spec.AccessModes = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteMany}
	first, beside := bound(podWithClaim(ns, "first", "disk"), "node-1"), bound(podWithClaim(ns, "beside", "disk"), "node-1")
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(disk), c.Add(shared), c.Add(first), c.Add(beside),
		c.Add(bound(podWithClaim(ns, "here", "shared"), "node-1")), c.Add(bound(podWithClaim(ns, "there", "shared"), "node-2"))))
	second := c.Add(bound(podWithClaim(ns, "second", "disk"), "node-2"))
	awaitUnready(t, env, second, "FailedAttachVolume: Multi-Attach error", "already used by pod(s)")
	c.Remove(first)
	c.Remove(beside)
	kit.Must(t, env.WaitForReady(t.Context(), second))
}

// pkg/volume/util/operationexecutor/operation_generator.go, GenerateMountVolumeFunc, and
// pkg/kubelet/volumemanager/populator/desired_state_of_world_populator.go, getPVCExtractPV.
func TestAKubeletChecksTheClaimsOfAPodThatBypassedTheScheduler(t *testing.T) {
	env, c, ns := nodes.use(t)
	single, unbound := kit.Claim(ns, "single"), kit.Claim(ns, "unbound")
	single.Spec.AccessModes, unbound.Spec.VolumeName = []corev1.PersistentVolumeAccessMode{corev1.ReadWriteOncePod}, "absent"
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(single), c.Add(bound(podWithClaim(ns, "first", "single"), "node-1"))))
	awaitUnready(t, env, c.Add(bound(podWithClaim(ns, "second", "single"), "node-1")), "already in use by another pod")
	c.Add(unbound)
	awaitUnready(t, env, c.Add(bound(podWithClaim(ns, "third", "unbound"), "node-1")), `"unbound" is not found or not bound`)
}

// pkg/scheduler/framework/plugins/volumebinding, and pkg/volume/util/operationexecutor/operation_generator.go, checkNodeAffinity.
func TestAVolumeLiesInAZoneThatItsClassAllows(t *testing.T) {
	env, c, ns := nodes.use(t)
	c.Add(&storagev1.StorageClass{ObjectMeta: kit.Meta("", ns), Provisioner: "kcmenv/simulated", AllowedTopologies: []corev1.TopologySelectorTerm{{
		MatchLabelExpressions: []corev1.TopologySelectorLabelRequirement{{Key: corev1.LabelTopologyZone, Values: []string{"zone-2"}}},
	}}})
	claim, picky, anywhere := kit.Claim(ns, "data"), podWithClaim(ns, "picky", "data"), podWithClaim(ns, "anywhere", "data")
	claim.Spec.StorageClassName, picky.Spec.NodeSelector = &ns, map[string]string{corev1.LabelTopologyZone: "zone-1"}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(claim), c.Add(anywhere)))
	if got := current(t, c, anywhere).Spec.NodeName; got != "node-2" {
		t.Errorf("the pod is on %s", got)
	}
	awaitUnready(t, env, c.Add(picky), "Unschedulable")
	kit.Must(t, env.DeleteAndWait(t.Context(), anywhere))
	placed := c.Add(bound(podWithClaim(ns, "placed", "data"), "node-1"))
	awaitUnready(t, env, placed, "MountVolume.NodeAffinity check failed")
	kit.Must(t, env.SetPodState(t.Context(), placed, kcmenv.PodReady))
	wantPod(t, c, placed, "Pending Ready=False ContainerCreating")
}

// The external-provisioner's pkg/controller/controller.go, getPVCSource and getSnapshotSource.
func TestAClaimNeedsItsDataSource(t *testing.T) {
	env, c, ns := nodes.use(t)
	clone, restored := kit.Claim(ns, "clone"), kit.Claim(ns, "restored")
	clone.Spec.DataSource = &corev1.TypedLocalObjectReference{Kind: "PersistentVolumeClaim", Name: "data"}
	restored.Spec.DataSource = &corev1.TypedLocalObjectReference{APIGroup: ptr.To("snapshot.storage.k8s.io"), Kind: "VolumeSnapshot", Name: "monday"}
	awaitUnready(t, env, c.Add(restored), "error getting snapshot monday")
	awaitUnready(t, env, c.Add(clone), "ProvisioningFailed", `"data" not found`)
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(kit.Claim(ns, "data")), clone))
}

// The external-resizer's pkg/modifycontroller/modify_status.go.
func TestAClaimTakesAnotherVolumeAttributesClass(t *testing.T) {
	env, c, ns := nodes.use(t)
	claim, class := kit.Claim(ns, "data"), &storagev1.VolumeAttributesClass{ObjectMeta: kit.Meta("", ns), DriverName: "kcmenv/simulated", Parameters: map[string]string{"iops": "1"}}
	if realMinor(t) < 34 {
		kit.WantError(t, c.Create(t.Context(), class), "no matches for kind")
		return
	}
	kit.Must(t, env.WaitForReady(t.Context(), c.Add(claim)))
	c.Merge(claim, `{"spec":{"volumeAttributesClassName":"`+ns+`"}}`)
	awaitUnready(t, env, claim, "does not have the VolumeAttributesClass", "does not exist")
	fresh := kit.Claim(ns, "fresh")
	fresh.Spec.VolumeAttributesClassName = &ns
	awaitUnready(t, env, c.Add(fresh), "ProvisioningFailed", "not found")

	kit.Must(t, env.WaitForReady(t.Context(), c.Add(class), claim, fresh))
	now, volume := kit.Claim(ns, "data"), &corev1.PersistentVolume{ObjectMeta: kit.Meta("", claim.Spec.VolumeName)}
	c.WantPresent(now, volume)
	if ptr.Deref(now.Status.CurrentVolumeAttributesClassName, "") != ns || ptr.Deref(volume.Spec.VolumeAttributesClassName, "") != ns || now.Status.ModifyVolumeStatus != nil || showClaim(now) != "1Gi" {
		t.Errorf("the claim has %+v, and the volume %+v", now.Status, volume.Spec)
	}
}
