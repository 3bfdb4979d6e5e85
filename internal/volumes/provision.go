package volumes

import (
	"errors"
	"fmt"
	"hash/crc32"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/component-helpers/scheduling/corev1/nodeaffinity"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

const (
	// The volume binder sets provisionerAnnotation on a claim once it wants a new volume for it. By
	// then it has found no existing volume, and a claim that binds late has been given a node.
	provisionerAnnotation = "volume.kubernetes.io/storage-provisioner"
	// provisionedAnnotation tells the binder to leave a volume's deletion to somebody else.
	provisionedAnnotation = "pv.kubernetes.io/provisioned-by"
	// NodeAnnotation holds the node that the scheduler has chosen for a claim that binds late.
	NodeAnnotation = "volume.kubernetes.io/selected-node"
)

// Ours reports whether the volume binder has asked the simulated provisioner for a claim's volume.
func Ours(claim *corev1.PersistentVolumeClaim) bool {
	return claim.Annotations[provisionerAnnotation] == Provisioner
}

// Exclusive reports whether a volume is simulated, and can be attached to only one node at a time.
func Exclusive(volume *corev1.PersistentVolume) bool {
	modes, driver := volume.Spec.AccessModes, ptr.Deref(volume.Spec.CSI, corev1.CSIPersistentVolumeSource{}).Driver
	return driver == Driver && !slices.Contains(modes, corev1.ReadWriteMany) && !slices.Contains(modes, corev1.ReadOnlyMany)
}

// ToDelete reports whether a volume is simulated, has lost its claim, and is not to be retained.
func ToDelete(volume *corev1.PersistentVolume) bool {
	return volume.Annotations[provisionedAnnotation] == Provisioner && volume.Status.Phase == corev1.VolumeReleased &&
		volume.Spec.PersistentVolumeReclaimPolicy == corev1.PersistentVolumeReclaimDelete && volume.DeletionTimestamp == nil
}

// ClassOf returns the name of a claim's StorageClass.
func ClassOf(claim *corev1.PersistentVolumeClaim) string {
	if legacy, set := claim.Annotations[corev1.BetaStorageClassAnnotation]; set {
		return legacy
	}
	return ptr.Deref(claim.Spec.StorageClassName, "")
}

// New returns the volume for a claim. node is the one that the scheduler has chosen, or nil.
func New(claim *corev1.PersistentVolumeClaim, class *storagev1.StorageClass, node *corev1.Node) *corev1.PersistentVolume {
	name := "pvc-" + string(claim.UID)
	volume := &corev1.PersistentVolume{
		ObjectMeta: metav1.ObjectMeta{Name: name, Annotations: map[string]string{provisionedAnnotation: Provisioner}},
		Spec: corev1.PersistentVolumeSpec{
			PersistentVolumeSource:        corev1.PersistentVolumeSource{CSI: &corev1.CSIPersistentVolumeSource{Driver: Driver, VolumeHandle: name}},
			ClaimRef:                      &corev1.ObjectReference{APIVersion: "v1", Kind: kubelet.ClaimKind, Namespace: claim.Namespace, Name: claim.Name, UID: claim.UID},
			Capacity:                      corev1.ResourceList{corev1.ResourceStorage: *claim.Spec.Resources.Requests.Storage()},
			AccessModes:                   claim.Spec.AccessModes,
			VolumeMode:                    claim.Spec.VolumeMode,
			StorageClassName:              class.Name,
			MountOptions:                  class.MountOptions,
			PersistentVolumeReclaimPolicy: ptr.Deref(class.ReclaimPolicy, corev1.PersistentVolumeReclaimDelete),
		},
	}
	if ptr.Deref(claim.Spec.VolumeAttributesClassName, "") != "" {
		volume.Spec.VolumeAttributesClassName = claim.Spec.VolumeAttributesClassName
	}
	places := class.AllowedTopologies
	if Exclusive(volume) {
		places = onePlace(places, node, turnOf(claim.Name))
	}
	volume.Spec.NodeAffinity = affinityFor(places)
	return volume
}

// onePlace returns where a disk lies: at its node, or else in the allowed place whose turn it is. With neither to
// go by, it returns nil, which is everywhere. A zone picked at random would keep pods from the nodes that they ask for.
func onePlace(allowed []corev1.TopologySelectorTerm, node *corev1.Node, turn int) []corev1.TopologySelectorTerm {
	if node != nil {
		return placeOf(node, allowed)
	}
	if len(allowed) == 0 {
		return nil
	}
	place := allowed[turn%len(allowed)].DeepCopy()
	for i, label := range place.MatchLabelExpressions {
		place.MatchLabelExpressions[i].Values = []string{label.Values[turn%len(label.Values)]}
	}
	return []corev1.TopologySelectorTerm{*place}
}

// placeOf returns a node's zone, and its other labels that a class's topology names.
func placeOf(node *corev1.Node, allowed []corev1.TopologySelectorTerm) []corev1.TopologySelectorTerm {
	keys := sets.New(corev1.LabelTopologyZone)
	for _, term := range allowed {
		for _, label := range term.MatchLabelExpressions {
			keys.Insert(label.Key)
		}
	}
	var place corev1.TopologySelectorTerm
	for _, key := range sets.List(keys.Intersection(sets.KeySet(node.Labels))) {
		place.MatchLabelExpressions = append(place.MatchLabelExpressions, corev1.TopologySelectorLabelRequirement{Key: key, Values: []string{node.Labels[key]}})
	}
	if len(place.MatchLabelExpressions) == 0 {
		return nil
	}
	return []corev1.TopologySelectorTerm{place}
}

func affinityFor(places []corev1.TopologySelectorTerm) *corev1.VolumeNodeAffinity {
	if len(places) == 0 {
		return nil
	}
	terms := make([]corev1.NodeSelectorTerm, len(places))
	for i, place := range places {
		for _, label := range place.MatchLabelExpressions {
			terms[i].MatchExpressions = append(terms[i].MatchExpressions, corev1.NodeSelectorRequirement{Key: label.Key, Operator: corev1.NodeSelectorOpIn, Values: label.Values})
		}
	}
	return &corev1.VolumeNodeAffinity{Required: &corev1.NodeSelector{NodeSelectorTerms: terms}}
}

// turnOf returns a number that is consecutive for the claims of a StatefulSet's pods, so that they are
// spread, and the same for all claims of one pod, so that they lie together.
func turnOf(claim string) int {
	ordinal, err := strconv.ParseUint(claim[strings.LastIndex(claim, "-")+1:], 10, 16)
	if err != nil {
		return int(uint16(crc32.ChecksumIEEE([]byte(claim))))
	}
	return int(ordinal)
}

// Reaches reports whether a node can use a volume.
func Reaches(node *corev1.Node, volume *corev1.PersistentVolume) bool {
	affinity := volume.Spec.NodeAffinity
	if affinity == nil || affinity.Required == nil {
		return true
	}
	matches, _ := nodeaffinity.NewLazyErrorNodeSelector(affinity.Required).Match(node) // A term that is invalid matches nothing.
	return matches
}

// CheckClone returns why a claim cannot be a clone of source, or nil.
func CheckClone(claim, source *corev1.PersistentVolumeClaim) error {
	wants, has := claim.Spec.Resources.Requests.Storage(), source.Spec.Resources.Requests.Storage()
	switch {
	case source.Status.Phase != corev1.ClaimBound:
		return fmt.Errorf("the PVC DataSource %s must have a status of Bound", source.Name)
	case source.DeletionTimestamp != nil:
		return fmt.Errorf("the PVC DataSource %s is currently being deleted", source.Name)
	case wants.Cmp(*has) < 0:
		return fmt.Errorf("new PVC request must be greater than or equal in size to the specified PVC data source, requested %s but source is %s", wants, has)
	case !ptr.Equal(claim.Spec.VolumeMode, source.Spec.VolumeMode):
		return errors.New("the source PVC and destination PVCs must have the same volume mode for cloning")
	default:
		return nil
	}
}
