package kcmenv_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestCRDsThatComeAndGo(t *testing.T) {
	env, c := spare.take(t)
	starts := func() int { return strings.Count(sparesManagerLog.String(), "Proceeding to collect garbage") }
	configMap := func(name string) func() client.Object {
		return func() client.Object { return kit.ConfigMap("default", name) }
	}

	t.Run("a change of served versions", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		crd := kit.CRD("Moved", "v1", "v2")
		c.Add(crd)
		c.Cascade("default")
		kit.Must(t, c.Patch(t.Context(), crd, client.RawPatch("application/json-patch+json", []byte(`[{"op":"replace","path":"/spec/versions/1/served","value":false}]`))))
		checkPropagation(t, c, configMap("moved"), func(name string) client.Object { return kit.Custom("Moved", "default", name) })
	})

	t.Run("a burst restarts only the collector, and not for each CRD", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		others, before := onePID(t, runDir(env), "--controllers=namespace"), starts()
		namespace := c.Add(kit.Namespace("burst"))
		c.Remove(namespace)
		for _, crd := range manyCRDs(20) {
			c.Add(crd)
		}
		c.Cascade("default")
		c.AwaitGone(namespace)
		if restarts := starts() - before; restarts < 1 || restarts > 5 {
			t.Errorf("the collector restarted %d times for 20 CRDs", restarts)
		}
		if now := onePID(t, runDir(env), "--controllers=namespace"); now != others {
			t.Errorf("the namespace controller's process changed from %d to %d", others, now)
		}
	})

	for kind, meanwhile := range map[string]func(c kit.Client, deleteCRD func()){
		"Running":    func(_ kit.Client, deleteCRD func()) { deleteCRD() },
		"Restarting": func(c kit.Client, deleteCRD func()) { c.Add(kit.CRD("Newcomer")); deleteCRD() },
		"Paused": func(_ kit.Client, deleteCRD func()) {
			kit.Must(t, env.ControllerManager.PauseGC())
			deleteCRD()
			kit.Must(t, env.ControllerManager.ResumeGC(t.Context()))
		},
	} {
		t.Run("deleting a CRD collects its objects' children, with the collector "+kind, func(t *testing.T) {
			c, name := kit.NewClient(t, env.Config), strings.ToLower(kind)
			crd := c.Add(kit.CRD(kind))
			owner, other := c.Add(kit.Custom(kind, "default", "owner")), c.Add(configMap(name+"-other")())
			child, shared := c.Add(configMap(name)(), owner), c.Add(configMap(name+"-shared")(), owner, other)
			c.Cascade("default")
			meanwhile(c, func() {
				c.Remove(crd)
				c.AwaitGone(crd)
			})
			c.AwaitGone(child)
			kit.Eventually(t, func() error {
				return kit.Unless(c.Exists(shared) && len(shared.GetOwnerReferences()) == 1, "got %v, want it kept by its other owner alone", shared)
			})
		})
	}

	t.Run("a CRD that is replaced by one of another version", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		crd := c.Add(kit.CRD("Replaced"))
		owner := c.Add(kit.Custom("Replaced", "default", "owner"))
		child := c.Add(configMap("replaced")(), owner)
		kit.Must(t, env.ControllerManager.PauseGC())
		c.Remove(crd)
		c.AwaitGone(crd)
		removed := time.Now()
		c.Add(kit.CRD("Replaced", "v2"))
		kit.Eventually(t, func() error { return kit.Unless(time.Since(removed) > 2*time.Second, "timestamps count whole seconds") })
		latecomer := c.Add(configMap("latecomer")(), owner)
		kit.Must(t, env.ControllerManager.ResumeGC(t.Context()))
		c.AwaitGone(child)
		wantStuck(t, env, latecomer, "can never be honoured")
	})

	t.Run("an object is not gone because its kind is hidden", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		crd := c.Add(kit.CRD("Hidden"))
		object := c.Add(kit.Custom("Hidden", "default", "kept"))
		kit.Must(t, c.Patch(t.Context(), crd, client.RawPatch("application/json-patch+json", []byte(`[{"op":"replace","path":"/spec/versions/0/served","value":false}]`))))
		kit.Eventually(t, func() error {
			return kit.Lacks(fmt.Sprint(env.WaitForDeletion(kit.Within(t, 100*time.Millisecond), object)), "serves no version")
		})
	})

	t.Run("pausing shows half-deleted state", func(t *testing.T) {
		c := kit.NewClient(t, env.Config)
		owner := c.Add(configMap("paused-owner")())
		child := c.Add(configMap("paused-child")(), owner)
		for range 2 {
			kit.Must(t, env.ControllerManager.PauseGC())
		}
		c.Remove(owner, foreground)
		c.Add(kit.CRD("WhilePaused"))
		wantStuck(t, env, owner, "the garbage collector is paused; call ResumeGC")
		c.WantPresent(owner, child)
		before := starts()
		for range 2 {
			kit.Must(t, env.ControllerManager.ResumeGC(t.Context()))
		}
		if starts() != before+1 {
			t.Errorf("the collector became ready %d times by the return of ResumeGC, want once", starts()-before)
		}
		c.AwaitGone(child, owner)
	})
	c.Cascade("default")
}
