package nodes

import (
	"context"
	"errors"
	"maps"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/resource"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/util/sets"

	"github.com/kcmenv/envtest-kcm/internal/kubelet"
)

// A "loan" is an extended resource or a size of huge pages, such as a GPU, that the nodes from Start have
// only while a pod asks for it, since such names cannot be known beforehand. There is no loan of what a
// test has given to some node itself.

func hugePages(name corev1.ResourceName) bool {
	return strings.HasPrefix(string(name), corev1.ResourceHugePagesPrefix)
}

func lendable(name corev1.ResourceName) bool {
	return hugePages(name) || strings.Contains(string(name), "/")
}

// loanOf returns how much of a resource is lent.
func loanOf(name corev1.ResourceName) resource.Quantity {
	if hugePages(name) {
		return plentyOfBytes()
	}
	return plenty()
}

func lent(name corev1.ResourceName, amount resource.Quantity) bool {
	return lendable(name) && amount.Equal(loanOf(name))
}

// borrowed returns the resources of which a pod needs a loan.
func borrowed(pod *corev1.Pod) (names []corev1.ResourceName) {
	for name := range kubelet.Requests(pod) {
		if lendable(name) {
			names = append(names, name)
		}
	}
	return names
}

// givenTo returns the resources that a test has given to a node itself, of the kinds that could be lent.
func (s *simulator) givenTo(node *corev1.Node) (names []corev1.ResourceName) {
	for _, resources := range []corev1.ResourceList{node.Status.Capacity, node.Status.Allocatable} {
		for name, amount := range resources {
			if lendable(name) && (!s.registered(node.Name) || !lent(name, amount)) {
				names = append(names, name)
			}
		}
	}
	return names
}

// dueLoans returns, for each of the nodes that has the wrong loans, a copy with the right ones.
func (s *simulator) dueLoans(nodes []*corev1.Node) map[*corev1.Node]*corev1.Node {
	wanted := sets.New[corev1.ResourceName]()
	for _, pod := range s.borrowers.list(metav1.NamespaceAll) {
		wanted.Insert(borrowed(pod)...)
	}
	for _, node := range nodes {
		wanted.Delete(s.givenTo(node)...)
	}
	due := map[*corev1.Node]*corev1.Node{}
	for _, node := range nodes {
		capacity, allocatable := withLoans(node.Status.Capacity, wanted), withLoans(node.Status.Allocatable, wanted)
		same := equality.Semantic.DeepEqual(capacity, node.Status.Capacity) && equality.Semantic.DeepEqual(allocatable, node.Status.Allocatable)
		if s.registered(node.Name) && !same {
			next := node.DeepCopy()
			next.Status.Capacity, next.Status.Allocatable = capacity, allocatable
			due[node] = next
		}
	}
	return due
}

func withLoans(resources corev1.ResourceList, wanted sets.Set[corev1.ResourceName]) corev1.ResourceList {
	next := withDefaults(resources, nil)
	maps.DeleteFunc(next, lent)
	for name := range wanted {
		next[name] = loanOf(name)
	}
	return next
}

func (s *simulator) owesLoans() bool { return len(s.dueLoans(s.nodes.list(""))) > 0 }

// checkLoans restarts the scheduler if any loans are due, and lend then makes them while it is down.
// A running scheduler would put every waiting pod on the first node that gets its loan.
func (s *simulator) checkLoans(ctx context.Context) error {
	if !s.owesLoans() {
		return nil
	}
	s.scheduler.Restart()
	if err := s.scheduler.AwaitReady(ctx); err != nil {
		return err
	}
	if s.owesLoans() {
		return errors.New("the nodes have not got their loans")
	}
	return nil
}

// lend returns no error, because checkLoans sees what is left to do.
func (s *simulator) lend(ctx context.Context) {
	if !s.owesLoans() {
		return
	}
	// The mirror may still lack a node that the test has made for its pod.
	list, err := s.client.CoreV1().Nodes().List(ctx, metav1.ListOptions{})
	if err != nil {
		return
	}
	for node, next := range s.dueLoans(pointers(list.Items)) {
		if _, err := s.patchNode(ctx, node, next, "status"); err != nil && !lostRace(err) {
			s.warnOfFailure(ctx, nodeKind, node, err)
		}
	}
}

// outbid reports whether the nodes from Start still have a loan of something that a test has given to a node.
func (s *simulator) outbid(node *corev1.Node) bool {
	for _, name := range s.givenTo(node) {
		for _, other := range s.nodes.list("") {
			if s.registered(other.Name) && lent(name, other.Status.Allocatable[name]) {
				return true
			}
		}
	}
	return false
}
