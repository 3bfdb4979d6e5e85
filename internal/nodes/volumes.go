package nodes

import (
	"context"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// The volume binder sets provisionerAnnotation on a claim once it wants a new volume for it. By
	// then it has found no existing volume, and a claim that binds late has been given a node.
	provisionerAnnotation = "volume.kubernetes.io/storage-provisioner"
	// provisionedAnnotation tells the binder to leave a volume's deletion to somebody else.
	provisionedAnnotation = "pv.kubernetes.io/provisioned-by"
	// csiDriver differs from the provisioner's name, because a driver's name cannot hold a slash.
	csiDriver = "simulated.kcmenv"

	// reminderDelay is how long the scheduler gets to notice by itself that a claim is bound.
	reminderDelay = 500 * time.Millisecond
)

func (s *simulator) syncClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	switch {
	case claim.DeletionTimestamp != nil:
		return nil
	case claim.Spec.VolumeName == "" && claim.Annotations[provisionerAnnotation] == kubelet.Provisioner:
		return s.provision(ctx, claim)
	case claim.Status.Phase == corev1.ClaimBound && claim.Spec.Resources.Requests.Storage().Cmp(*claim.Status.Capacity.Storage()) > 0:
		return s.expand(ctx, claim)
	default:
		return nil
	}
}

func (s *simulator) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	name, className := "pvc-"+string(claim.UID), ptr.Deref(claim.Spec.StorageClassName, "")
	if legacy, set := claim.Annotations[corev1.BetaStorageClassAnnotation]; set {
		className = legacy
	}
	class, exists := s.classes.get("", className)
	if !exists {
		return nil
	} else if claim.Spec.Selector != nil {
		s.warn(ctx, claimKind, claim, "ProvisioningFailed", "claim Selector is not supported")
		return nil
	}
	_, err := s.client.CoreV1().PersistentVolumes().Create(ctx, &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{provisionedAnnotation: kubelet.Provisioner}},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: csiDriver, VolumeHandle: name}},
			ClaimRef:                      &corev1.ObjectReference{APIVersion: "v1", Kind: claimKind, Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *claim.Spec.Resources.Requests.Storage()},
			AccessModes:                   claim.Spec.AccessModes,
			VolumeMode:                    claim.Spec.VolumeMode,
			VolumeAttributesClassName:     claim.Spec.VolumeAttributesClassName,
			StorageClassName:              class.Name,
			MountOptions:                  class.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
		},
	}, metav1.CreateOptions{})
	return client.IgnoreAlreadyExists(err)
}

// expand grows a claim's volume to the requested size. It need not check that the class allows
// expansion, because admission refuses a larger request otherwise.
func (s *simulator) expand(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	volumes, size := s.client.CoreV1().PersistentVolumes(), *claim.Spec.Resources.Requests.Storage()
	volume, err := volumes.Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return client.IgnoreNotFound(err)
	}
	class, exists := s.classes.get("", volume.Spec.StorageClassName)
	if !exists || class.Provisioner != kubelet.Provisioner {
		return nil
	}
	if volume.Spec.Capacity.Storage().Cmp(size) < 0 {
		volume.Spec.Capacity[corev1.ResourceStorage] = size
		if _, err := volumes.Update(ctx, volume, metav1.UpdateOptions{}); err != nil {
			return err
		}
	}
	claim = claim.DeepCopy()
	claim.Status.Capacity = volume.Spec.Capacity
	_, err = s.client.CoreV1().PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, claim, metav1.UpdateOptions{})
	return err
}

// remindScheduler makes up for a race in the scheduler. Told that a claim is bound, it may try the pod again
// before its own cache of claims knows that, and then leaves the pod alone for five minutes. Any event of a volume ends that wait.
func (s *simulator) remindScheduler(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	waits := slices.ContainsFunc(s.pods.list(claim.Namespace), func(pod *corev1.Pod) bool {
		return strings.Contains(kubelet.Condition(pod.Status, corev1.PodScheduled).Message, "unbound immediate PersistentVolumeClaims")
	})
	if !waits || claim.Spec.VolumeName == "" {
		return nil
	}
	return client.IgnoreNotFound(s.client.Nudge(ctx, kube.Named(kube.Core(volumeKind, false), "", claim.Spec.VolumeName)))
}

// reclaim deletes a simulated volume whose claim has gone, unless it is to be retained.
func (s *simulator) reclaim(ctx context.Context, volume *corev1.PersistentVolume) error {
	if volume.Annotations[provisionedAnnotation] != kubelet.Provisioner || volume.Status.Phase != corev1.VolumeReleased ||
		volume.Spec.PersistentVolumeReclaimPolicy != corev1.PersistentVolumeReclaimDelete || volume.DeletionTimestamp != nil {
		return nil
	}
	return s.client.Delete(ctx, kube.Object{Kind: kube.Core(volumeKind, false), ObjectMeta: volume.ObjectMeta},
		metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &volume.ResourceVersion}})
}
