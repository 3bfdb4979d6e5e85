package plane

import (
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"syscall"
	"testing"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestMain(m *testing.M) { kit.Main(m, nil) }

// controller-runtime reports that as ErrProcessDone up to v0.23, and then as ESRCH.
func TestAProcessThatHasJustExitedIsStopped(t *testing.T) {
	for cause, fails := range map[error]bool{os.ErrProcessDone: false, syscall.ESRCH: false, syscall.EPERM: true} {
		p := part{stop: func() error { return fmt.Errorf("unable to signal: %w", cause) }}
		if err := p.finish(); (err != nil) != fails {
			t.Errorf("after %q, got %v", cause, err)
		}
	}
}

// On Windows there is no wrapper, and controller-runtime before v0.25 fails to send SIGTERM.
func TestAProcessThatEnvtestCannotSignalIsKilled(t *testing.T) {
	etcd := &envtest.Etcd{Path: filepath.Join(kit.Assets(), "etcd"), DataDir: t.TempDir(), StartTimeout: time.Minute}
	kit.Must(t, etcd.Start())
	defer etcd.Stop() //nolint:errcheck // It only cleans up after a failure.
	p := part{owner: reflect.ValueOf(etcd), stop: func() error { return fmt.Errorf("unable to signal: %w", errors.ErrUnsupported) }}
	p.launches = []launch{{state: p.state()}}
	unwrapped := p.launches[0]
	kit.Must(t, p.finish())
	if unwrapped.runs() {
		t.Error("the launch is thought to run")
	}
	if conn, err := net.Dial("tcp", etcd.URL.Host); err == nil {
		conn.Close()
		t.Error("etcd still listens")
	}
}
