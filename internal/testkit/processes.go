package testkit

import (
	"bytes"
	"fmt"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/go-logr/logr/funcr"

	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// Processes returns the command line, by id, of each live process that mentions
// all of parts. A test passes a folder of its own, so it finds only what it started.
func Processes(t testing.TB, parts ...string) map[int]string {
	t.Helper()
	output, err := exec.Command("ps", "-A", "-ww", "-o", "pid=", "-o", "stat=", "-o", "args=").Output()
	Must(t, err)
	found := map[int]string{}
lines:
	for line := range strings.Lines(string(output)) {
		fields := strings.Fields(line)
		for _, part := range parts {
			if !strings.Contains(line, part) {
				continue lines
			}
		}
		if pid, err := strconv.Atoi(fields[0]); err == nil && !strings.HasPrefix(fields[1], "Z") {
			found[pid] = strings.Join(fields[2:], " ")
		}
	}
	return found
}

// Leftovers describes the processes that mention a temporary folder, and its files.
func Leftovers(t testing.TB, tmp string) error {
	t.Helper()
	if processes, files := Processes(t, tmp), Entries(t, tmp); len(processes)+len(files) > 0 {
		return fmt.Errorf("left behind: processes %v, files %v", processes, files)
	}
	return nil
}

// A Buffer may be written and read at the same time.
type Buffer struct {
	mu     sync.Mutex
	buffer bytes.Buffer
}

func (b *Buffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.Write(p)
}

func (b *Buffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.buffer.String()
}

// Logger returns a logger that writes both its messages and its warnings to b.
func (b *Buffer) Logger() *logging.Logger {
	return logging.To(funcr.New(func(_, args string) { fmt.Fprintln(b, args) }, funcr.Options{}), b)
}

// AwaitLine waits for a line that contains all of parts, and returns it.
func (b *Buffer) AwaitLine(t testing.TB, parts ...string) (found string) {
	t.Helper()
	Eventually(t, func() error {
		lines := b.Lines(parts...)
		if len(lines) == 0 {
			text := b.String()
			return fmt.Errorf("no line has %q in:\n%s", parts, text[max(0, len(text)-4000):])
		}
		found = lines[0]
		return nil
	})
	return found
}

// Lines returns the whole lines so far that contain all of parts.
func (b *Buffer) Lines(parts ...string) []string {
	var lines []string
	for line := range strings.Lines(b.String()) {
		line, matches := strings.CutSuffix(line, "\n")
		for _, part := range parts {
			matches = matches && strings.Contains(line, part)
		}
		if matches {
			lines = append(lines, line)
		}
	}
	return lines
}
