// Package interrupted_test tests kcmtest.Interrupt. Its tests run one at a time, on clusters of their own,
// because each makes dozens of runs, and a run settles far sooner on a cluster that is otherwise idle.
package interrupted_test

import (
	"cmp"
	"errors"
	"fmt"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/go-logr/logr"
	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	logf "sigs.k8s.io/controller-runtime/pkg/log"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

func TestMain(m *testing.M) {
	logf.SetLogger(logr.Discard())
	kit.Main(m, func() error { return errors.Join(basic.Stop(), withNodes.Stop()) })
}

var (
	basic      = &kcmenv.Environment{CRDs: widgetCRDs()}
	withNodes  = &kcmenv.Environment{CRDs: widgetCRDs(), Nodes: 3}
	startBasic = sync.OnceValues(basic.Start)
	startNodes = sync.OnceValues(withNodes.Start)
)

func widgetCRDs() []*apiextensionsv1.CustomResourceDefinition {
	return []*apiextensionsv1.CustomResourceDefinition{kit.WithStatus(kit.CRD("Widget"))}
}

func use(t *testing.T, nodes bool) *kcmenv.Environment {
	env, start := basic, startBasic
	if nodes {
		env, start = withNodes, startNodes
	}
	_, err := start()
	kit.Must(t, err)
	return env
}

// A usersTest is a test whose failure is an outcome to check. Like a real one, its Fatalf ends the goroutine.
type usersTest struct {
	*testing.T
	// name replaces that of T, if it is set.
	name     string
	deadline time.Time

	mu     sync.Mutex
	failed bool
	output strings.Builder
}

func (u *usersTest) Name() string                { return cmp.Or(u.name, u.T.Name()) }
func (u *usersTest) Deadline() (time.Time, bool) { return u.deadline, !u.deadline.IsZero() }

func (u *usersTest) Failed() bool {
	u.mu.Lock()
	defer u.mu.Unlock()
	return u.failed
}

func (u *usersTest) Logf(format string, args ...any) {
	u.mu.Lock()
	defer u.mu.Unlock()
	fmt.Fprintf(&u.output, format+"\n", args...)
}

func (u *usersTest) Errorf(format string, args ...any) {
	u.Logf(format, args...)
	u.mu.Lock()
	defer u.mu.Unlock()
	u.failed = true
}

func (u *usersTest) Fatalf(format string, args ...any) {
	u.Errorf(format, args...)
	runtime.Goexit()
}

func (u *usersTest) Fatal(args ...any) { u.Fatalf("%s", fmt.Sprint(args...)) }

// take returns whether the test has failed and what it has been told, and starts it afresh.
func (u *usersTest) take() (failed bool, told string) {
	u.mu.Lock()
	defer u.mu.Unlock()
	failed, told = u.failed, u.output.String()
	u.failed = false
	u.output.Reset()
	return failed, told
}
