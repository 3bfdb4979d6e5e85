package kcmtest_test

import (
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestMisuseFailsTheTest(t *testing.T) {
	var u usersTest
	kcmtest.Start(&u, nil)
	kcmtest.Start(&u, &kcmenv.Environment{ControllerManager: kcmenv.ControllerManager{Controllers: []string{"gcc"}}})
	kcmtest.Namespace(&u, &kcmenv.Environment{})
	kcmtest.ReportOnFailure(&u, nil)
	kcmtest.Client(&u, &kcmenv.Environment{})
	kcmtest.Manager(&u, nil, nil, manager.Options{}, nil)
	kit.WantText(t, u.output.String(), "is nil", `unknown controller "gcc"`, "Namespace: the environment is not running", "ReportOnFailure: ", "Client: ", "Manager: ")
}

func TestHelpers(t *testing.T) {
	suite, env := &usersTest{}, &kcmenv.Environment{}
	config := kcmtest.Start(suite, env)
	t.Cleanup(suite.end)
	if suite.failed {
		t.Fatal(suite.output.String())
	}
	c := kit.NewClient(t, config)

	var made kit.Buffer
	t.Run("parallel", func(t *testing.T) {
		for range 4 {
			t.Run("With Pods/And_Claims", func(t *testing.T) {
				t.Parallel()
				c, ns := kit.NewClient(t, config), kcmtest.Namespace(t, env)
				c.Add(kit.Claim(ns, "data"))
				c.Add(kit.BoundPod(ns, "db", "data"))
				fmt.Fprintln(&made, ns)
			})
		}
	})
	for _, ns := range made.Lines() {
		kit.WantText(t, ns, "testhelpers-parallel-with-pods-and-claims-")
		c.WantGone(kit.Namespace(ns))
	}

	t.Run("any name of a test", func(t *testing.T) {
		random, alphabet := rand.New(rand.NewPCG(1, 2)), []rune("aZ09-_/ .é日[")
		for _, length := range []int{0, 1, 2, 5, 56, 57, 58, 100, 300} {
			u := &usersTest{}
			for range length {
				u.name += string(alphabet[random.IntN(len(alphabet))])
			}
			ns := kcmtest.Namespace(u, env)
			if u.end(); u.failed || len(validation.IsDNS1123Label(ns)) > 0 {
				t.Errorf("the test %q got the namespace %q: %s", u.name, ns, &u.output)
			}
		}
	})

	t.Run("a stuck namespace fails its test before the deadline", func(t *testing.T) {
		u := &usersTest{name: "stuck"}
		c.Add(kit.Held(kit.ConfigMap(kcmtest.Namespace(u, env), "held")))
		u.deadline = time.Now().Add(8 * time.Second)
		if u.end(); !u.failed {
			t.Error("the test passed")
		}
		kit.WantText(t, u.output.String(), "is still terminating", `/held: finalizer "example.com/cleanup" remains`)
	})

	t.Run("a failed test gets the report", func(t *testing.T) {
		account, err := env.ServiceAccountConfig(t.Context(), types.NamespacedName{Namespace: "default", Name: "powerless"})
		kit.Must(t, err)
		kit.WantError(t, kit.NewClient(t, account).List(t.Context(), &corev1.PodList{}, client.InNamespace("default")), "forbidden")
		c.Cascade("default")
		c.Cascade("default")
		suite.failed = true
		suite.end()
		kit.WantText(t, suite.output.String(), "powerless may not list pods", "configmaps default/child-of-owner-", "the garbage collector had already deleted it")
		kit.WantError(t, env.Reset(t.Context()), "not running")
	})
}
