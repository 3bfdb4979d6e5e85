package kcmenv_test

import (
	"errors"
	"os"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func init() {
	prepareChild = func(mode string) error {
		if mode != "isolated" {
			return nil
		}
		tmp := os.TempDir()
		return errors.Join(raiseLoopback(), unix.Mount(tmp, tmp, "", unix.MS_BIND, ""), unix.Mount("", tmp, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOEXEC|unix.MS_NOSUID|unix.MS_NODEV, ""))
	}
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
	if err != nil {
		return err
	}
	defer unix.Close(socket)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
}

func TestWithNoDefaultRouteAndANoexecTempFolder(t *testing.T) {
	t.Parallel()
	p, cache := newTestProcess(t, "isolated"), t.TempDir()
	p.Env = append(p.Env, "XDG_CACHE_HOME="+cache)
	kit.Isolate(p.SysProcAttr, unix.CLONE_NEWNET|unix.CLONE_NEWNS)
	kit.WantText(t, p.begin(t).output.AwaitLine(t, "ready: "), "ready: yes")
	if len(kit.Processes(t, p.tmp, "--advertise-address=127.0.0.1")) == 0 {
		t.Error("the API server found an address by itself, so this shows nothing")
	}
	if len(kit.Processes(t, cache, "guard-etcd")) != 1 {
		t.Errorf("etcd's wrapper is not in the cache folder:\n%s", &p.output)
	}
	kit.Must(t, p.Process.Kill())
	kit.Eventually(t, func() error {
		return errors.Join(kit.Leftovers(t, p.tmp), kit.Unless(!strings.Contains(strings.Join(kit.Entries(t, cache), " "), "kcmenv-guard"), "the wrappers remain"))
	})
}
