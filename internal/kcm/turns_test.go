package kcm

import (
	"testing"
	"time"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/apimachinery/pkg/types"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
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
