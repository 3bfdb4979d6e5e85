package kcm

import (
	"cmp"
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"

	"github.com/kcmenv/envtest-kcm/internal/audit/audittest"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/internal/writes"
)

// mayEstablish reports whether the gate opens for a CRD without a further event.
func (r *rig) mayEstablish(crd *apiextensionsv1.CustomResourceDefinition) bool {
	ctx := kit.Within(r.t, 200*time.Millisecond)
	r.awaitAware(ctx, crd.UID)
	return ctx.Err() == nil
}

func newCRD(kind string) *apiextensionsv1.CustomResourceDefinition {
	crd := kit.CRD(kind)
	crd.UID = types.UID(kind)
	return crd
}

func TestACRDIsEstablishedOnlyOnceTheOldCollectorHasEnded(t *testing.T) {
	r, crd := newRig(t), newCRD("Widget")
	old := r.next()
	old.becomeReady()
	if r.mayEstablish(crd) {
		t.Error("the gate opened before the collector had heard of the CRD")
	}
	if r.observe(crd, false); r.mayEstablish(crd) {
		t.Error("the gate opened while the old collector ran")
	}
	old.end <- nil
	kit.Eventually(t, func() error { return kit.Unless(r.mayEstablish(crd), "the gate stays shut") })
}

func TestATurnHoldsNewCRDsBackUnlessTheyAreEstablishedAnyway(t *testing.T) {
	r, passing, forced := newRig(t), newCRD("Passing"), newCRD("Forced")
	run := r.next()
	r.held = map[types.UID]crd{}
	r.observe(passing, false)
	r.observe(forced, false)
	if r.mayEstablish(passing) {
		t.Error("the gate opened during a turn")
	}
	r.observe(passing, true)
	r.wantInterrupted(run, false)
	forced.Status.Conditions = []apiextensionsv1.CustomResourceDefinitionCondition{{Type: apiextensionsv1.Established, Status: apiextensionsv1.ConditionTrue}}
	r.observe(forced, false)
	if r.wantInterrupted(run, true); len(r.held) > 0 {
		t.Errorf("still holds %v", r.held)
	}
}

func TestOnlyGarbageThatIsWaitingEarnsATurn(t *testing.T) {
	const (
		create = `{"verb": "create", "objectRef": {"resource": "configmaps"}, "responseStatus": {"code": 201}}`
		apply  = `{"verb": "patch", "objectRef": {"resource": "configmaps"}, "responseStatus": {"code": 201}}`
		update = `{"verb": "update", "objectRef": {"resource": "configmaps"}, "responseStatus": {"code": 200}}`
		remove = `{"verb": "delete", "objectRef": {"resource": "configmaps"}, "responseStatus": {"code": 200}}`
		noKind = `{"verb": "delete", "objectRef": {"apiGroup": "apiextensions.k8s.io", "resource": "customresourcedefinitions", "name": "widgets.example.com"}, "responseStatus": {"code": 200}}`
		widget = `{"verb": "create", "objectRef": {"apiGroup": "example.com", "resource": "widgets"}, "responseStatus": {"code": 201}}`
	)
	for name, test := range map[string]struct {
		events       string
		worked, down time.Duration
		want         bool
	}{
		"nothing written":          {"", 0, time.Hour, false},
		"a create":                 {create, 0, 2 * waitIfLikely, false},
		"an apply that creates":    {apply, 0, 2 * waitIfLikely, false},
		"a create, long ago":       {create, 0, 2 * waitIfPossible, true},
		"an update":                {update, 0, 2 * waitIfLikely, true},
		"a delete":                 {remove, 0, 2 * waitIfLikely, true},
		"an unused CRD's deletion": {noKind, 0, time.Hour, false},
		"a used CRD's deletion":    {widget + "\n" + noKind, 0, 2 * waitIfLikely, true},

		"a delete that was probably seen":           {remove, workTime, 2 * waitIfLikely, false},
		"a delete that was probably seen, long ago": {remove, workTime, 2 * waitIfPossible, true},
		"a create that was probably seen, long ago": {create, workTime, 2 * waitIfPossible, true},
		"writes that were surely seen":              {create + "\n" + remove, 2 * slowestReaction, time.Hour, false},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			log := audittest.New(t)
			r.Writes, r.Establisher = writes.NewIndex(log.Log), &Establisher{client: &kube.Client{}}
			log.AddLine(cmp.Or(test.events, "{}"))
			r.next()
			r.readySince = time.Now()
			r.workedUntil(r.readySince.Add(test.worked))
			r.crdChanged(false)
			if r.downSince = time.Now().Add(-test.down); r.starved() != test.want {
				t.Errorf("a turn is due: %t", !test.want)
			}
		})
	}
}

func TestARestartKeepsCreditForTheTimeWorked(t *testing.T) {
	r := newRig(t)
	r.next().becomeReady()
	began := time.Now().Add(-time.Hour)
	r.readySince = began
	if r.crdChanged(false); !r.caughtUp.After(began) || !r.surelyCaughtUp.After(began) {
		t.Errorf("after an hour's work, caught up to %s, and surely to %s", r.caughtUp, r.surelyCaughtUp)
	}
}
