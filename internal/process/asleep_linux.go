package process

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Observe tells whether Go programs are all asleep at once.
//
// The threads can only be read one after another, so one that is still to be read could wake one
// that has been. But it would use some CPU time to do so, which the kernel counts in nanoseconds.
func Observe(pids []int) Wakefulness {
	before, err := cpuTime(pids)
	if err != nil {
		return Unknown
	}
	for _, pid := range pids {
		if state := observeThreads(pid); state != Asleep {
			return state
		}
	}
	if after, err := cpuTime(pids); err != nil || after != before {
		return Awake
	}
	return Asleep
}

func cpuTime(pids []int) (nanoseconds int64, _ error) {
	for _, pid := range pids {
		// This is the clock that clock_getcpuclockid(3) returns.
		const scheduled = 2
		var used unix.Timespec
		if err := unix.ClockGettime(^int32(pid)<<3|scheduled, &used); err != nil {
			return 0, err
		}
		nanoseconds += used.Nano()
	}
	return nanoseconds, nil
}

func observeThreads(pid int) Wakefulness {
	dir := fmt.Sprintf("/proc/%d/task", pid)
	threads, err := os.ReadDir(dir)
	// A Go program always has several threads. This may be a script that has the real one as its child.
	if err != nil || len(threads) < 2 {
		return Unknown
	}
	for _, thread := range threads {
		stat, err := os.ReadFile(filepath.Join(dir, thread.Name(), "stat"))
		// The state follows the program's name, which is in parentheses and may contain some.
		if err != nil || !bytes.HasPrefix(stat[bytes.LastIndexByte(stat, ')')+1:], []byte(" S")) {
			return Awake
		}
	}
	return Asleep
}
