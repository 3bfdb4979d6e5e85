package kcmenv_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr/funcr"
	admissionv1 "k8s.io/api/admissionregistration/v1"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
	"github.com/kcmenv/envtest-kcm/kcmenv/kcmtest"
)

// logged is everything that went to controller-runtime's logger.
var logged kit.Buffer

// childVariable makes the test binary act as a user's test process; see leak_test.go.
const childVariable = "AS_TEST_PROCESS"

var childMain func()

func TestMain(m *testing.M) {
	logf.SetLogger(funcr.New(func(prefix, args string) { fmt.Fprintln(&logged, prefix, args) }, funcr.Options{}))
	if os.Getenv(childVariable) != "" {
		childMain()
		return
	}
	kit.Main(m, func() error {
		var errs []error
		for _, s := range []*shared{stock, fast, nodes, presets, spare, resettable, spareNodes, unswept} {
			errs = append(errs, s.env.Stop())
		}
		return errors.Join(errs...)
	})
}

// A shared control plane starts when a test first needs it.
type shared struct {
	env  *kcmenv.Environment
	once sync.Once
	err  error
	turn sync.Mutex
}

// Tests use these at the same time. They keep to their own namespaces, and leave the controllers as they are.
var (
	stock   = &shared{env: &kcmenv.Environment{CRDs: testCRDs()}}
	fast    = &shared{env: &kcmenv.Environment{CRDs: testCRDs(), FastNamespaceDeletion: true, FinishPodDeletion: true}}
	nodes   = &shared{env: &kcmenv.Environment{CRDs: testCRDs(), Nodes: 3, FinishPodDeletion: true, ControllerManager: controllers("+resourcequota")}}
	presets = &shared{env: &kcmenv.Environment{ControllerManager: kcmenv.ControllerManager{
		Controllers: []string{"+accounts", "+storage", "+workloads", "+csrsigning", "+resourcequota", "+endpointslice", "+nodeipam"},
	}}}
)

// Tests take these in turn, and may do to them whatever Reset undoes.
var (
	spare      = &shared{env: &kcmenv.Environment{CRDs: testCRDs(), ControllerManager: kcmenv.ControllerManager{Err: &sparesManagerLog}}}
	spareNodes = &shared{env: &kcmenv.Environment{Nodes: 4, FinishPodDeletion: true}}
	unswept    = &shared{env: sweepOnly()}
	resettable = &shared{env: withEnforcedOwners(&kcmenv.Environment{
		CRDs: testCRDs(), ControllerManager: controllers("+accounts", "+workloads"),
		WebhookInstallOptions: kcmenv.WebhookInstallOptions{
			ValidatingWebhooks: []*admissionv1.ValidatingWebhookConfiguration{validatingWebhook("installed", []string{"limitranges"}, admissionv1.Delete)},
		},
	})}

	sparesManagerLog kit.Buffer
)

func withEnforcedOwners(env *kcmenv.Environment) *kcmenv.Environment {
	env.ControlPlane.GetAPIServer().Configure().Append("enable-admission-plugins", "OwnerReferencesPermissionEnforcement")
	return env
}

// testCRDs are Widget, and the cluster-scoped Gadget.
func testCRDs() []*apiextensionsv1.CustomResourceDefinition {
	gadget := kit.CRD("Gadget")
	gadget.Spec.Scope = apiextensionsv1.ClusterScoped
	return []*apiextensionsv1.CustomResourceDefinition{kit.CRD("Widget"), gadget}
}

// use marks the test as parallel, and returns the environment, a client and a namespace.
func (s *shared) use(t *testing.T) (*kcmenv.Environment, kit.Client, string) {
	t.Helper()
	t.Parallel()
	return s.env, s.client(t), kcmtest.Namespace(t, s.env)
}

// take marks the test as parallel, and gives it the whole cluster, which is reset afterwards.
func (s *shared) take(t *testing.T) (*kcmenv.Environment, kit.Client) {
	t.Helper()
	t.Parallel()
	return s.takeNow(t)
}

// takeNow is take for a test that cannot be parallel.
func (s *shared) takeNow(t *testing.T) (*kcmenv.Environment, kit.Client) {
	t.Helper()
	s.turn.Lock()
	t.Cleanup(s.turn.Unlock)
	c := s.client(t)
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), 2*time.Minute)
		defer cancel()
		kit.Must(t, s.env.Reset(ctx))
	})
	kcmtest.ReportOnFailure(t, s.env)
	return s.env, c
}

func (s *shared) client(t *testing.T) kit.Client {
	t.Helper()
	s.once.Do(func() { _, s.err = s.env.Start() })
	kit.Must(t, s.err)
	return kit.NewClient(t, s.env.Config)
}

// start runs an environment for one test.
func start(t testing.TB, env *kcmenv.Environment) kit.Client {
	t.Helper()
	return kit.NewClient(t, kcmtest.Start(t, env))
}

func controllers(names ...string) kcmenv.ControllerManager {
	return kcmenv.ControllerManager{Controllers: names}
}

// kubectl runs as an administrator, the way that envtest offers.
func kubectl(t *testing.T, env *kcmenv.Environment, args ...string) (string, error) {
	user, err := env.AddUser(kcmenv.User{Name: "kubectl", Groups: []string{"system:masters"}}, nil)
	kit.Must(t, err)
	command, err := user.Kubectl()
	kit.Must(t, err)
	stdout, _, err := command.Run(args...)
	return fmt.Sprint(stdout), err
}
