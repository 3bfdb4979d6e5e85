package nodes

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/utils/ptr"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

// reminderDelay is how long the scheduler gets to notice by itself that a claim is bound.
const reminderDelay = 500 * time.Millisecond

func (s *simulator) syncClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	s.warnOfUnreadable(ctx, claimKind, claim)
	toProvision := claim.Spec.VolumeName == "" && volumes.Ours(claim)
	if claim.DeletionTimestamp != nil || !toProvision && !volumes.Growing(claim) && !volumes.Modifying(claim) {
		return nil
	}
	// The mirror may still lack a state that was set on the namespace just before.
	namespace, _, err := s.client.Get(ctx, kube.NamespaceKind(), "", claim.Namespace, "")
	if err != nil {
		return err
	}
	state := cmp.Or(s.states.of(claim).volumes, s.states.of(&namespace).volumes)
	if toProvision {
		return s.provision(ctx, claim, state)
	}
	return s.change(ctx, claim, state)
}

func (s *simulator) provision(ctx context.Context, claim *corev1.PersistentVolumeClaim, state volumes.State) error {
	class, exists := s.classes.get("", volumes.ClassOf(claim))
	if !exists || state == volumes.Pending {
		return nil
	}
	if problem := s.checkClaim(ctx, claim, state); problem != nil {
		s.warn(ctx, claimKind, claim, "ProvisioningFailed", fmt.Sprintf("failed to provision volume with StorageClass %q: %v", class.Name, problem))
		s.lookAgain(claimKind, claim)
		return nil
	}
	var node *corev1.Node
	if name := claim.Annotations[volumes.NodeAnnotation]; name != "" {
		selected, err := s.client.CoreV1().Nodes().Get(ctx, name, metav1.GetOptions{})
		if err != nil {
			return err
		}
		node = selected
	}
	_, err := s.client.CoreV1().PersistentVolumes().Create(ctx, volumes.New(claim, class, node), metav1.CreateOptions{})
	return client.IgnoreAlreadyExists(err)
}

// checkClaim returns why a claim gets no volume for now, or nil.
func (s *simulator) checkClaim(ctx context.Context, claim *corev1.PersistentVolumeClaim, state volumes.State) error {
	if state == volumes.ProvisioningFailed {
		return errors.New(volumes.Asked)
	}
	if claim.Spec.Selector != nil {
		return errors.New("claim Selector is not supported")
	}
	if name := ptr.Deref(claim.Spec.VolumeAttributesClassName, ""); name != "" {
		driver, err := s.driverOf(ctx, name)
		if err != nil {
			return err
		}
		if driver != volumes.Provisioner && driver != volumes.Driver {
			return fmt.Errorf("VAC %s referenced in PVC is for driver %s which does not match driver name %s", name, driver, volumes.Provisioner)
		}
	}
	return s.checkSource(ctx, claim)
}

// driverOf reads a VolumeAttributesClass, in whichever version the API server serves.
func (s *simulator) driverOf(ctx context.Context, attributesClass string) (driver string, err error) {
	for _, version := range []string{"v1beta1", "v1"} {
		var class *unstructured.Unstructured
		resource := schema.GroupVersionResource{Group: "storage.k8s.io", Version: version, Resource: "volumeattributesclasses"}
		class, err = s.client.Dynamic.Resource(resource).Get(ctx, attributesClass, metav1.GetOptions{})
		if err == nil {
			driver, _, _ = unstructured.NestedString(class.Object, "driverName")
			return driver, nil
		}
	}
	return "", err
}

// checkSource returns why a claim cannot be filled from another claim or a snapshot, or nil.
func (s *simulator) checkSource(ctx context.Context, claim *corev1.PersistentVolumeClaim) error {
	source := ptr.Deref(claim.Spec.DataSource, corev1.TypedLocalObjectReference{})
	snapshots := schema.GroupVersionResource{Group: "snapshot.storage.k8s.io", Version: "v1", Resource: "volumesnapshots"}
	switch (schema.GroupKind{Group: ptr.Deref(source.APIGroup, ""), Kind: source.Kind}) {
	case schema.GroupKind{Kind: claimKind}:
		original, err := s.client.CoreV1().PersistentVolumeClaims(claim.Namespace).Get(ctx, source.Name, metav1.GetOptions{})
		if err != nil {
			return fmt.Errorf("error getting PVC %s: %w", source.Name, err)
		}
		return volumes.CheckClone(claim, original)
	case schema.GroupKind{Group: snapshots.Group, Kind: "VolumeSnapshot"}:
		if _, err := s.client.Metadata.Resource(snapshots).Namespace(claim.Namespace).Get(ctx, source.Name, metav1.GetOptions{}); err != nil {
			return fmt.Errorf("error getting snapshot %s: %w", source.Name, err)
		}
	}
	return nil
}

// change takes a claim one stage further in a resize and in a modification. It need not check that the
// class allows expansion, because admission refuses a larger request otherwise.
func (s *simulator) change(ctx context.Context, claim *corev1.PersistentVolumeClaim, state volumes.State) error {
	core := s.client.CoreV1()
	volume, err := core.PersistentVolumes().Get(ctx, claim.Spec.VolumeName, metav1.GetOptions{})
	if err != nil {
		return client.IgnoreNotFound(err)
	}
	class, exists := s.classes.get("", volume.Spec.StorageClassName)
	if !exists || class.Provisioner != volumes.Provisioner {
		return nil
	}
	c := volumes.Change{Claim: claim.DeepCopy(), Volume: volume.DeepCopy(), State: state, Offline: s.offline(claim), Now: now()}
	if name := ptr.Deref(claim.Spec.VolumeAttributesClassName, ""); name != "" && volumes.Modifying(claim) {
		_, err := s.driverOf(ctx, name)
		if client.IgnoreNotFound(err) != nil {
			return err
		}
		c.ClassMissing = apierrors.IsNotFound(err)
	}
	c.Grow()
	c.Modify()
	if c.ClassMissing || c.Offline {
		s.lookAgain(claimKind, claim)
	}
	if c.Warning != nil {
		s.warn(ctx, claimKind, claim, c.Warning.Reason, c.Warning.Message)
	}
	if !equality.Semantic.DeepEqual(c.Volume, volume) {
		if _, err := core.PersistentVolumes().Update(ctx, c.Volume, metav1.UpdateOptions{}); err != nil {
			return err
		}
		s.enqueue(claimKind, claim)
	}
	if !equality.Semantic.DeepEqual(c.Claim, claim) {
		_, err = core.PersistentVolumeClaims(claim.Namespace).UpdateStatus(ctx, c.Claim, metav1.UpdateOptions{})
	}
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

func (s *simulator) reclaim(ctx context.Context, volume *corev1.PersistentVolume) error {
	if !volumes.ToDelete(volume) {
		return nil
	}
	return s.client.Delete(ctx, kube.Object{Kind: kube.Core(volumeKind, false), ObjectMeta: volume.ObjectMeta},
		metav1.DeleteOptions{Preconditions: &metav1.Preconditions{ResourceVersion: &volume.ResourceVersion}})
}
