package explain

import (
	"context"
	"fmt"
	"slices"

	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/printable"
)

// Unready returns a line for each cause that keeps some of the objects from being ready.
// Pods come first, because what owns them usually waits for them.
func (c Cluster) Unready(ctx context.Context, objects []kube.Object) []string {
	return newDiagnosis(c).lines(ctx, slices.Concat(kube.Filter(objects, kube.Object.IsPod), kube.Filter(objects, mayHaveReadiness)))
}

// mayHaveReadiness reports whether an object other than a pod is worth checking for readiness. It
// leaves out an owned ReplicaSet, which would only repeat what its Deployment says.
func mayHaveReadiness(o kube.Object) bool {
	if o.Kind.Group == "" {
		return o.Kind.Is("persistentvolumeclaims") || o.Kind.Is("nodes")
	}
	return !o.Kind.Is("replicasets.apps") || len(o.OwnerReferences) == 0
}

// lines returns why the objects are not ready. Objects of one kind with the
// same cause share a line.
func (d *diagnosis) lines(ctx context.Context, objects []kube.Object) (lines []string) {
	type group struct{ kind, cause string }
	var order []group
	names := map[group][]string{}
	for _, o := range objects {
		s, found := d.read(ctx, o)
		if !found || s.Terminating() {
			continue
		}
		v := judge(s)
		if v.lack == "" && o.Kind.Is("services") {
			v, _ = d.judgeEndpoints(ctx, decode[corev1.Service](s)) // An error only shortens the explanation.
		}
		if v.lack != "" && !v.slight {
			g := group{kind: o.Kind.Name, cause: d.cause(ctx, s, v)}
			if len(names[g]) == 0 {
				order = append(order, g)
			}
			names[g] = append(names[g], kube.QualifiedName(o.Namespace, o.Name))
		}
	}
	for _, g := range order {
		lines = append(lines, printable.Line(NameGroup(g.kind, names[g][0], len(names[g]))+": "+g.cause))
	}
	return lines
}

// NameGroup names several objects of a kind by the first of them.
func NameGroup(kind, first string, count int) string {
	if count == 1 {
		return kind + " " + first
	}
	return fmt.Sprintf("%s %s and %d more", kind, first, count-1)
}

// A diagnosis finds out why objects are not ready. It lists each kind at most once in each namespace.
type diagnosis struct {
	Cluster
	lists map[listKey]map[string]subject
}

type listKey struct {
	kind      kube.Kind
	namespace string
}

func newDiagnosis(c Cluster) *diagnosis {
	return &diagnosis{Cluster: c, lists: map[listKey]map[string]subject{}}
}

// all returns the objects of a kind, by name. It ignores a failure to list them, which only
// shortens the explanation.
func (d *diagnosis) all(ctx context.Context, kind kube.Kind, namespace string) map[string]subject {
	key := listKey{kind: kind, namespace: namespace}
	if d.lists[key] == nil {
		d.lists[key] = map[string]subject{}
		if list, err := d.Client.Dynamic.Resource(kind.GroupVersionResource).Namespace(namespace).List(ctx, metav1.ListOptions{}); err == nil {
			for _, item := range list.Items {
				d.lists[key][item.GetName()] = subjectOf(kind, &item)
			}
		}
	}
	return d.lists[key]
}

func (d *diagnosis) read(ctx context.Context, o kube.Object) (subject, bool) {
	s, found := d.all(ctx, o.Kind, o.Namespace)[o.Name]
	return s, found
}
