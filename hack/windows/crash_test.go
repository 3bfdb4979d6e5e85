//go:build windows

// Package windows_test has the tests for Windows, which hack/test-wine.sh runs.
// They need KUBEBUILDER_ASSETS to hold that platform's binaries.
package windows_test

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/windows"

	"github.com/kcmenv/envtest-kcm/internal/process"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

const childVariable = "AS_TEST_PROCESS"

func TestMain(m *testing.M) {
	if os.Getenv(childVariable) == "" {
		os.Exit(m.Run())
	}
	// This is a user's test, which takes one order.
	env := &kcmenv.Environment{}
	_, err := env.Start()
	fmt.Println("started:", err)
	orders := bufio.NewScanner(os.Stdin)
	if orders.Scan() && orders.Text() == "panic" {
		panic("a test's bug")
	}
	fmt.Println("stopped:", env.Stop())
}

// children returns the names of a process's children, by their ids.
func children(t *testing.T, parent int) map[uint32]string {
	snapshot, err := windows.CreateToolhelp32Snapshot(windows.TH32CS_SNAPPROCESS, 0)
	kit.Must(t, err)
	defer windows.CloseHandle(snapshot) //nolint:errcheck // Nothing is lost.
	names := map[uint32]string{}
	entry := windows.ProcessEntry32{Size: uint32(unsafe.Sizeof(windows.ProcessEntry32{}))}
	for err := windows.Process32First(snapshot, &entry); err == nil; err = windows.Process32Next(snapshot, &entry) {
		if name := windows.UTF16ToString(entry.ExeFile[:]); entry.ParentProcessID == uint32(parent) && name != "conhost.exe" {
			names[entry.ProcessID] = name
		}
	}
	return names
}

// afterAnotherGuard returns the clusters' folders that remain once another environment has come and gone.
func afterAnotherGuard(t *testing.T, tmp string) []string {
	guard, err := process.NewGuard(tmp, "kcmenv-")
	kit.Must(t, err)
	kit.Must(t, guard.Close())
	left, err := filepath.Glob(filepath.Join(tmp, "kcmenv-*"))
	kit.Must(t, err)
	return left
}

func TestNothingOutlivesTheTestProcess(t *testing.T) {
	for _, ending := range []string{"stop", "panic", "kill"} {
		t.Run(ending, func(t *testing.T) {
			tmp := t.TempDir()
			var output kit.Buffer
			test := exec.Command(os.Args[0])
			test.Env = append(test.Environ(), childVariable+"=1", "TMP="+tmp)
			test.Stdout, test.Stderr = &output, &output
			orders, err := test.StdinPipe()
			kit.Must(t, err)
			kit.Must(t, test.Start())
			kit.WantText(t, output.AwaitLine(t, "started: "), "<nil>")
			if left := afterAnotherGuard(t, tmp); len(left) != 1 {
				t.Errorf("a running cluster has the folders %q", left)
			}

			var names []string
			handles := map[windows.Handle]string{}
			for pid, name := range children(t, test.Process.Pid) {
				handle, err := windows.OpenProcess(windows.SYNCHRONIZE|windows.PROCESS_TERMINATE, false, pid)
				kit.Must(t, err)
				t.Cleanup(func() { _, _ = windows.TerminateProcess(handle, 1), windows.CloseHandle(handle) })
				names, handles[handle] = append(names, name), name
			}
			slices.Sort(names)
			if want := []string{"etcd.exe", "kube-apiserver.exe", "kube-controller-manager.exe", "kube-controller-manager.exe"}; !slices.Equal(names, want) {
				t.Errorf("the cluster has %q, want %q", names, want)
			}

			if ending == "kill" {
				kit.Must(t, test.Process.Kill())
			} else {
				fmt.Fprintln(orders, ending)
			}
			if err := test.Wait(); (err == nil) != (ending == "stop") {
				t.Errorf("the test process ended with %v:\n%s", err, &output)
			}
			const patienceInMilliseconds = 20_000
			for handle, name := range handles {
				if state, err := windows.WaitForSingleObject(handle, patienceInMilliseconds); state != windows.WAIT_OBJECT_0 {
					t.Errorf("%s runs on (%v)", name, err)
				}
			}
			if said := output.Lines("unguarded"); len(said) > 0 {
				t.Errorf("got %q", said)
			}
			if left, _ := filepath.Glob(filepath.Join(tmp, "*")); ending == "stop" && len(left) > 0 {
				t.Errorf("Stop left %q:\n%s", left, &output)
			}
			if left := afterAnotherGuard(t, tmp); len(left) > 0 {
				t.Errorf("the next start left %q", left)
			}
		})
	}
}
