package kcmenv_test

import (
	"errors"
	"flag"
	"fmt"
	"strings"
	"testing"
	"time"

	"k8s.io/apimachinery/pkg/api/meta"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/client-go/dynamic"
	"k8s.io/client-go/rest"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kcmenv/envtest-kcm/internal/kube"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

// churn adds a CRD and removes the one before every 100 ms, until the test ends.
func churn(t testing.TB, config *rest.Config) {
	c, done := kit.NewClient(t, config), make(chan struct{})
	t.Cleanup(func() { <-done })
	go func() {
		defer close(done)
		for i := 0; kube.Sleep(t.Context(), 100*time.Millisecond); i++ {
			err := errors.Join(c.Create(t.Context(), kit.CRD(fmt.Sprint("Passing", i))), client.IgnoreNotFound(c.Delete(t.Context(), kit.CRD(fmt.Sprint("Passing", i-1)))))
			if err != nil && t.Context().Err() == nil {
				t.Error(err)
			}
		}
	}()
}

var lateRounds = flag.Int("late-rounds", 4, "how many new kinds TestALateKindIsRightFromItsFirstObject tries")

// apply creates a custom object by the quickest way that there is. It neither waits for
// discovery, nor meets the delay that a create would before the CRD is established.
func apply(t *testing.T, c kit.Client, config *rest.Config, object *unstructured.Unstructured, owner client.Object) {
	t.Helper()
	object.SetOwnerReferences([]metav1.OwnerReference{c.Reference(owner)})
	resource, _ := meta.UnsafeGuessKindToResource(object.GroupVersionKind())
	objects := dynamic.NewForConfigOrDie(config).Resource(resource).Namespace(object.GetNamespace())
	kit.Eventually(t, func() error {
		_, err := objects.Apply(t.Context(), object.GetName(), object, metav1.ApplyOptions{FieldManager: "test"})
		return err
	})
}

// checkLateKind deletes an owner as soon as it has the first object of a new kind. A collector
// that does not know the kind would let the owner go at once, and delete the child later.
func checkLateKind(t *testing.T, config *rest.Config, round int, applied bool) {
	c, kind, policy := kit.NewClient(t, config), fmt.Sprint("Round", round), []metav1.DeletionPropagation{orphan, foreground}[round%2]
	owner, child := c.Add(kit.ConfigMap("default", strings.ToLower(kind))), kit.Held(kit.Custom(kind, "default", "child"))
	c.Cascade("default")
	crd := c.Add(kit.CRD(kind))
	if applied {
		apply(t, c, config, child, owner)
	} else {
		c.Add(child, owner)
	}
	c.Remove(owner, policy)
	kit.Eventually(t, func() error { return c.Get(t.Context(), client.ObjectKeyFromObject(child), child) })
	if policy == orphan {
		c.AwaitGone(owner)
		if c.Exists(child); len(child.GetOwnerReferences()) > 0 || child.GetDeletionTimestamp() != nil {
			t.Errorf("round %d: the child was not orphaned: %v", round, child)
		}
	} else if c.AwaitTerminating(child); !c.Exists(owner) {
		t.Errorf("round %d: the owner did not wait for its child", round)
	}
	c.Release(child)
	c.AwaitGone(owner)
	c.Remove(crd)
	c.AwaitGone(crd)
}

func TestALateKindIsRightFromItsFirstObject(t *testing.T) {
	env, _ := spare.take(t)
	for round := range *lateRounds {
		checkLateKind(t, env.Config, round, round%4 >= 2)
	}
}

func TestGarbageIsCollectedWhileCRDsKeepComing(t *testing.T) {
	env, _ := spare.take(t)
	churn(t, env.Config)
	for round := range *lateRounds {
		checkLateKind(t, env.Config, round, round%4 >= 2)
	}
}

func TestResumeGCReturnsWhileCRDsKeepComing(t *testing.T) {
	env, _ := spare.take(t)
	kit.Must(t, env.ControllerManager.PauseGC())
	churn(t, env.Config)
	kit.Must(t, env.ControllerManager.ResumeGC(kit.Within(t, time.Minute)))
}
