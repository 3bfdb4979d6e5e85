package kcmtest_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	admissionv1 "k8s.io/api/admissionregistration/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/apimachinery/pkg/util/validation"
	"sigs.k8s.io/controller-runtime/pkg/client"
	logf "sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"

	"github.com/go-logr/logr"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestMain(m *testing.M) {
	logf.SetLogger(logr.Discard())
	kit.Main(m, shared.Stop)
}

// shared has the workload controllers, and a webhook for ConfigMaps with the label "checked".
var (
	shared = &kcmenv.Environment{
		ControllerManager:     kcmenv.ControllerManager{Controllers: []string{"+workloads"}},
		WebhookInstallOptions: kcmenv.WebhookInstallOptions{ValidatingWebhooks: []*admissionv1.ValidatingWebhookConfiguration{checkingWebhook()}},
	}
	startShared = sync.OnceValues(shared.Start)
)

func useShared(t *testing.T) kit.Client {
	config, err := startShared()
	kit.Must(t, err)
	return kit.NewClient(t, config)
}

// A usersTest is a T whose failure is an outcome to check.
type usersTest struct {
	name     string
	deadline time.Time
	failed   bool
	output   strings.Builder
	cleanups []func()
}

func (u *usersTest) Cleanup(cleanup func())      { u.cleanups = append(u.cleanups, cleanup) }
func (u *usersTest) Deadline() (time.Time, bool) { return u.deadline, !u.deadline.IsZero() }
func (u *usersTest) Failed() bool                { return u.failed }
func (u *usersTest) Helper()                     {}
func (u *usersTest) Name() string                { return u.name }

func (u *usersTest) Logf(format string, args ...any)   { fmt.Fprintf(&u.output, format+"\n", args...) }
func (u *usersTest) Fatalf(format string, args ...any) { u.Errorf(format, args...) }

func (u *usersTest) Errorf(format string, args ...any) {
	u.failed = true
	u.Logf(format, args...)
}

func (u *usersTest) end() {
	for _, cleanup := range slices.Backward(u.cleanups) {
		cleanup()
	}
	u.cleanups = nil
}

// asTest runs an example as a test, and prints any failure.
func asTest(name string, test func(kcmtest.T)) {
	u := &usersTest{name: name}
	test(u)
	u.end()
	fmt.Print(u.output.String())
}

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
		kit.WantText(t, suite.output.String(), "powerless may not list pods", "garbage collector: configmaps default/child-of-owner-")
		kit.WantError(t, env.Reset(t.Context()), "not running")
	})
}
