package process

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"testing"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

const idleVariable = "BE_AN_IDLE_PROGRAM"

func TestObserve(t *testing.T) {
	if os.Getenv(idleVariable) != "" {
		_, _ = os.Stdin.Read(make([]byte, 1))
		return
	}
	start := func(program *exec.Cmd) int {
		program.Env = append(program.Environ(), idleVariable+"=1")
		_, err := program.StdinPipe()
		kit.Must(t, errors.Join(err, program.Start()))
		t.Cleanup(func() { _, _ = program.Process.Kill(), program.Wait() })
		return program.Process.Pid
	}
	await := func(want Wakefulness, pids ...int) {
		t.Helper()
		kit.Eventually(t, func() error { return kit.Unless(Observe(pids) == want, "%v are not %d", pids, want) })
	}
	idle := start(exec.Command(os.Args[0], "-test.run=TestObserve"))
	await(Asleep, idle)
	await(Awake, idle, os.Getpid())
	await(Unknown, idle, start(exec.Command("/bin/sh", "-c", "read line")))

	kit.Must(t, syscall.Kill(idle, syscall.SIGSTOP))
	kit.Eventually(t, func() error { return kit.Lacks(kit.ReadFile(t, fmt.Sprintf("/proc/%d/stat", idle)), ") T ") })
	if Observe([]int{idle}) != Awake {
		t.Error("a suspended program counts as asleep")
	}
}
