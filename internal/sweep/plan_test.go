package sweep

import (
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/sets"
	"k8s.io/utils/ptr"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// A made is an object of the core group, which a test has written unless its methods say otherwise.
type made struct{ kube.Object }

func object(kind, name string) made {
	o := kube.Named(kube.Core(kind, kind != "Namespace"), "", name)
	if o.Kind.Namespaced {
		o.Namespace = "default"
	}
	o.UID, o.ResourceVersion = types.UID(name), "1"
	return made{o}.by("test")
}

func (m made) by(manager string) made {
	m.ManagedFields = []metav1.ManagedFieldsEntry{{Manager: manager}}
	return m
}

func (m made) changed() made {
	m.ResourceVersion = "2"
	return m
}

func (m made) replaced() made {
	m.UID += "-again"
	return m.changed()
}

func (m made) terminating() made {
	m.DeletionTimestamp = ptr.To(metav1.Now())
	return m.changed()
}

func (m made) controlledBy(owner made) made {
	m.OwnerReferences = []metav1.OwnerReference{{APIVersion: "v1", Kind: owner.Kind.Name, Name: owner.Name, UID: owner.UID, Controller: ptr.To(true)}}
	return m
}

func plannerFor(kept ...made) planner {
	b := newBaseline()
	for _, m := range append(kept, object("Namespace", "default")) {
		b.add(b.entries, entry{Object: m.Object, content: json.RawMessage("{}")})
	}
	return planner{
		baseline: b, entries: b.entries, removed: map[litter]sets.Set[types.UID]{},
		status: func(string) controllers.Status { return controllers.Status{} }, provided: func(kube.Object) bool { return false },
	}
}

// planOn describes the plan for a view that shows every object in the namespace.
func planOn(p planner, found ...made) string {
	var v view
	for _, m := range found {
		v.Objects = append(v.Objects, m.Object)
	}
	for _, e := range p.entries {
		if e.Namespace != "" {
			v.search.AddKinds(e.Kind)
		}
	}
	result := p.plan(v)
	var work []string
	for verb, objects := range map[string][]kube.Object{"remove": result.remove, "disown": result.disown, "inspect": result.inspect, "recreate": result.recreate} {
		for _, o := range objects {
			work = append(work, verb+" "+o.Name)
		}
	}
	slices.Sort(work)
	return strings.Join(work, ", ")
}

func TestPlan(t *testing.T) {
	const manager = "kube-controller-manager"
	kept, extra := object("Secret", "kept"), object("Secret", "extra")
	pod := func(name string) made { return object("Pod", name).by(manager).controlledBy(kept) }
	for name, test := range map[string]struct {
		baseline, found []made
		want            string
	}{
		"as it was":             {[]made{kept}, []made{kept}, ""},
		"a test's object":       {[]made{kept}, []made{kept, extra}, "remove extra"},
		"a change":              {[]made{kept}, []made{kept.changed()}, "inspect kept"},
		"a deletion":            {[]made{kept}, nil, "recreate kept"},
		"a deletion that hangs": {[]made{kept}, []made{kept.terminating()}, "remove kept"},
		"another of its name":   {[]made{kept}, []made{kept.replaced()}, "inspect kept"},
		"an owner that goes":    {[]made{kept}, []made{kept.changed().controlledBy(extra), extra}, "disown kept, remove extra"},

		"a pod that a controller replaced":  {[]made{kept, pod("old")}, []made{kept, pod("new")}, ""},
		"what was made for such a pod":      {[]made{kept}, []made{kept, pod("new"), object("Secret", "deep").by(manager).controlledBy(pod("new"))}, ""},
		"a pod of a test's own workload":    {nil, []made{kept, pod("new")}, "remove kept, remove new"},
		"a test that poses as a controller": {[]made{kept}, []made{kept, extra.controlledBy(kept)}, "remove extra"},

		"the API server's own":             {nil, []made{object("ConfigMap", "identity").by("kube-apiserver")}, ""},
		"what every namespace has":         {nil, []made{object("ConfigMap", kube.RootCAName).by(manager)}, ""},
		"the same, but from a test":        {nil, []made{object("ConfigMap", kube.RootCAName)}, "remove " + kube.RootCAName},
		"an Event, which never comes back": {nil, []made{object("Event", "note").by("kube-apiserver")}, "remove note"},
	} {
		if got := planOn(plannerFor(test.baseline...), test.found...); got != test.want {
			t.Errorf("%s: got %q, want %q", name, got, test.want)
		}
	}
}

func TestOnlyKubernetesOwnWebhookConfigurationsAreALaunchers(t *testing.T) {
	builtIn, custom := object("MutatingWebhookConfiguration", "built-in"), object("SlackWebhookConfiguration", "custom")
	builtIn.Kind.Group, custom.Kind.Group = "admissionregistration.k8s.io", kit.Group
	p := plannerFor()
	p.baseline.launched = true
	if got := planOn(p, builtIn, custom); got != "remove custom" {
		t.Errorf("got %q", got)
	}
}

func TestWhatAnOperatorMakesAgainForAKeptObjectStays(t *testing.T) {
	kept := object("Secret", "kept")
	child := object("ConfigMap", "child").controlledBy(kept)
	child.OwnerReferences[0].Controller = nil
	p := plannerFor(kept)
	p.noteRemoved([]kube.Object{child.Object})
	if same, again := planOn(p, kept, child), planOn(p, kept, child.replaced()); same != "remove child" || again != "" {
		t.Errorf("got %q for the same object, and %q for its successor", same, again)
	}
}

func TestATimeOutNamesWhatIsLeft(t *testing.T) {
	left := plan{recreate: []kube.Object{object("Secret", "deleted").Object}, inspect: []kube.Object{object("Secret", "changed").Object}}
	for i := range 70 {
		left.remove = append(left.remove, object("ConfigMap", fmt.Sprint("extra-", i)).Object)
	}
	kit.WantText(t, strings.Join(unfinished(left, errors.New("refused")), "\n"),
		"Secret default/deleted: has not come back", "Secret default/changed: may still differ", "ConfigMap default/extra-0: remains", "and 57 more objects", "refused")
	kit.WantText(t, strings.Join(unfinished(plan{}, nil), "\n"), "any object may remain")
}
