package nodes

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sync/errgroup"
	corev1 "k8s.io/api/core/v1"
	storagev1 "k8s.io/api/storage/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/util/retry"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/kubelet"
	"github.com/kcmenv/envtest-kcm/internal/volumes"
)

const (
	nodePrefix = "node-"
	zones      = 3
	// className names the default StorageClass. The tool kind uses the same name.
	className = "standard"
)

// freshNode returns the node with the given number, counting from 1, as it is when Start returns.
func (s *simulator) freshNode(number int) *corev1.Node {
	node := &corev1.Node{ObjectMeta: metav1.ObjectMeta{
		Name:        nodePrefix + strconv.Itoa(number),
		Labels:      map[string]string{corev1.LabelTopologyRegion: "region-1", corev1.LabelTopologyZone: "zone-" + strconv.Itoa((number-1)%zones+1)},
		Annotations: map[string]string{kubelet.NodeAnnotation: string(kubelet.NodeReady)},
	}}
	node.Labels = nodeLabels(node)
	node.Status = s.nodeStatus(node, kubelet.NodeReady)
	_ = json.Unmarshal(s.featuresPatch(), node) // This has an effect if the user's k8s.io/api has the field.
	return node
}

func freshClass() *storagev1.StorageClass {
	return &storagev1.StorageClass{
		ObjectMeta:           metav1.ObjectMeta{Name: className, Annotations: map[string]string{"storageclass.kubernetes.io/is-default-class": "true"}},
		Provisioner:          volumes.Provisioner,
		AllowVolumeExpansion: ptr.To(true),
		ReclaimPolicy:        ptr.To(corev1.PersistentVolumeReclaimDelete),
		// Late binding would be slow, because the scheduler checks such a
		// volume only once a second.
		VolumeBindingMode: ptr.To(storagev1.VolumeBindingImmediate),
	}
}

// registered reports whether a node is one of those that Start makes.
func (s *simulator) registered(name string) bool {
	number, _ := strconv.Atoi(strings.TrimPrefix(name, nodePrefix))
	return number >= 1 && number <= s.count && name == nodePrefix+strconv.Itoa(number)
}

// Provides reports whether an object is one that Restore brings back.
func (s *simulator) Provides(o kube.Object) bool {
	return o.Kind.Is("nodes") && s.registered(o.Name) || o.Kind.Is("storageclasses.storage.k8s.io") && o.Name == className
}

// Restore creates the nodes and the StorageClass, or resets them to how they were created. They
// may exist even at Start, if the caller supplies etcd's data folder from an earlier run.
func (s *simulator) Restore(ctx context.Context) error {
	list, err := s.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return fmt.Errorf("list the nodes: %w", err)
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(2 * workers)
	restore := func(subject string, try func() error) {
		group.Go(func() error {
			if err := retry.OnError(retry.DefaultBackoff, lostRace, try); err != nil {
				return fmt.Errorf("set up %s: %w", subject, err)
			}
			return nil
		})
	}
	restore("StorageClass "+className, func() error { return s.restoreClass(ctx) })
	for number := 1; number <= s.count; number++ {
		fresh := s.freshNode(number)
		if !slices.ContainsFunc(list.Items, func(node corev1.Node) bool { return node.Name == fresh.Name && untouched(&node, fresh) }) {
			restore("Node "+fresh.Name, func() error { return s.restoreNode(ctx, fresh) })
		}
	}
	return group.Wait()
}

// withMetadata returns meta with the fields that a test can change reset to those of fresh.
func withMetadata(meta, fresh metav1.ObjectMeta) metav1.ObjectMeta {
	meta.Labels, meta.Annotations, meta.Finalizers, meta.OwnerReferences = maps.Clone(fresh.Labels), maps.Clone(fresh.Annotations), nil, nil
	return meta
}

// restored returns node with its metadata and spec reset to those of fresh. It keeps the pod CIDRs,
// which cannot be changed once they are set.
func restored(node, fresh *corev1.Node) *corev1.Node {
	next := node.DeepCopy()
	next.ObjectMeta, next.Spec = withMetadata(node.ObjectMeta, fresh.ObjectMeta), corev1.NodeSpec{PodCIDR: node.Spec.PodCIDR, PodCIDRs: node.Spec.PodCIDRs}
	return next
}

func untouched(node, fresh *corev1.Node) bool {
	return equality.Semantic.DeepEqual(node, restored(node, fresh)) && sameStatus(node.Status, fresh.Status)
}

func sameStatus(a, b corev1.NodeStatus) bool {
	sameConditions := slices.EqualFunc(a.Conditions, b.Conditions, func(x, y corev1.NodeCondition) bool { return x.Type == y.Type && x.Status == y.Status })
	a.Conditions, b.Conditions = nil, nil
	return sameConditions && equality.Semantic.DeepEqual(a, b)
}

func (s *simulator) restoreNode(ctx context.Context, fresh *corev1.Node) error {
	nodes := s.client.CoreV1().Nodes()
	node, err := nodes.Create(ctx, fresh, metav1.CreateOptions{})
	if apierrors.IsAlreadyExists(err) {
		node, err = nodes.Get(ctx, fresh.Name, metav1.GetOptions{})
	}
	if err != nil {
		return err
	}
	// Even a node that was just created needs the update, because admission taints it.
	updated, err := nodes.Update(ctx, restored(node, fresh), metav1.UpdateOptions{})
	if apierrors.IsInvalid(err) || err == nil && node.DeletionTimestamp != nil {
		return s.replace(ctx, kube.Object{Kind: kube.Core(nodeKind, false), ObjectMeta: node.ObjectMeta})
	}
	if err == nil && !sameStatus(updated.Status, fresh.Status) {
		updated.Status = fresh.Status
		_, err = nodes.UpdateStatus(ctx, updated, metav1.UpdateOptions{})
	}
	if err != nil {
		return err
	}
	return s.declareFeatures(ctx, fresh.Name)
}

func (s *simulator) restoreClass(ctx context.Context) error {
	classes, fresh := s.client.StorageV1().StorageClasses(), freshClass()
	class, err := classes.Get(ctx, className, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		_, err = classes.Create(ctx, fresh, metav1.CreateOptions{})
		return err
	} else if err != nil {
		return err
	}
	if fresh.ObjectMeta = withMetadata(class.ObjectMeta, fresh.ObjectMeta); equality.Semantic.DeepEqual(class, fresh) {
		return nil
	}
	if _, err = classes.Update(ctx, fresh, metav1.UpdateOptions{}); apierrors.IsInvalid(err) || err == nil && class.DeletionTimestamp != nil {
		return s.replace(ctx, kube.Object{Kind: kube.Kind{GroupVersionResource: storagev1.SchemeGroupVersion.WithResource("storageclasses")}, ObjectMeta: class.ObjectMeta})
	}
	return err
}

// replace deletes an object that no update can restore. It then returns a NotFound error, which
// makes Restore retry and create the object anew.
func (s *simulator) replace(ctx context.Context, o kube.Object) error {
	if err := s.client.SetFinalizers(ctx, o, nil, metav1.PatchOptions{}); err != nil {
		return err
	}
	if err := s.client.Delete(ctx, o, metav1.DeleteOptions{}); err != nil {
		return err
	}
	return apierrors.NewNotFound(o.Kind.GroupResource(), o.Name)
}
