package kcmtest_test

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

func TestMain(m *testing.M) {
	logf.SetLogger(logr.Discard())
	kit.Main(m, func() error { return errors.Join(shared.Stop(), basic.Stop(), withNodes.Stop()) })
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

// basic has the default controllers, and withNodes has simulated nodes too. Both have the kind Widget.
var (
	basic      = &kcmenv.Environment{CRDs: widgetCRDs()}
	withNodes  = &kcmenv.Environment{CRDs: widgetCRDs(), Nodes: 3}
	startBasic = sync.OnceValues(basic.Start)
	startNodes = sync.OnceValues(withNodes.Start)
)

func widgetCRDs() []*apiextensionsv1.CustomResourceDefinition {
	return []*apiextensionsv1.CustomResourceDefinition{kit.WithStatus(kit.CRD("Widget"))}
}

func useBasic(t *testing.T) (*kcmenv.Environment, kit.Client) {
	config, err := startBasic()
	kit.Must(t, err)
	return basic, kit.NewClient(t, config)
}

func useNodes(t *testing.T) (*kcmenv.Environment, kit.Client) {
	config, err := startNodes()
	kit.Must(t, err)
	return withNodes, kit.NewClient(t, config)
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
