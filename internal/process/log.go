package process

import (
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	"github.com/kcmenv/envtest-kcm/internal/printable"
)

const (
	maxLogRead      = 32 << 20
	excerptLines    = 8
	excerptLineSize = 600
)

// A Log is the output of one program, over all its runs. It is a file, not a
// pipe, so that the program keeps running while a debugger pauses this process.
type Log struct {
	name  string
	file  *os.File
	teeMu *sync.Mutex
}

// Log returns the log of the program with the given name, and makes it if need be.
func (g *Guard) Log(name string) (*Log, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if i := slices.IndexFunc(g.logs, func(log *Log) bool { return log.name == name }); i >= 0 {
		return g.logs[i], nil
	}
	file, err := os.OpenFile(filepath.Join(g.dir, name+".log"), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	log := &Log{name: name, file: file, teeMu: &g.teeMu}
	g.logs = append(g.logs, log)
	return log, nil
}

// Logs returns the logs made so far.
func (g *Guard) Logs() []*Log {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.logs)
}

// Name returns the program's name.
func (l *Log) Name() string { return l.name }

// Text returns the log, or the last 32 MiB of a longer one.
func (l *Log) Text() string { return l.readFrom(0) }

func (l *Log) size() int64 {
	info, err := l.file.Stat()
	if err != nil {
		return 0
	}
	return info.Size()
}

func (l *Log) readFrom(offset int64) string {
	end := l.size()
	offset = min(end, max(offset, end-maxLogRead))
	content := make([]byte, end-offset)
	n, _ := l.file.ReadAt(content, offset) // What could be read is all there is to report.
	return string(content[:n])
}

// Tee returns a writer to the log and to also, which may be nil.
func (l *Log) Tee(also io.Writer) io.Writer {
	if also == nil {
		return l.file
	}
	return tee{log: l, also: also}
}

type tee struct {
	log  *Log
	also io.Writer
}

func (t tee) Write(p []byte) (int, error) {
	t.log.teeMu.Lock()
	defer t.log.teeMu.Unlock()
	_, _ = t.also.Write(p) // A broken writer of the caller's must not end the process.
	return t.log.file.Write(p)
}

// errorLine matches klog's errors, etcd's, and the flag packages' complaints,
// which pages of usage text follow.
var errorLine = regexp.MustCompile(`^([EF]\d{4} |[Ee]rror\b|panic:|fatal|flag provided|invalid (value|argument))|"level":"(error|fatal|panic)"|"err":`)

// Excerpt returns the lines of output that best explain a failure, ready to
// append to an error message: the last errors, or else the last lines.
func Excerpt(output string) string {
	var errorLines []string
	for line := range strings.Lines(output) {
		if errorLine.MatchString(line) {
			errorLines = append(errorLines, line)
		}
	}
	if len(errorLines) > 0 {
		output = strings.Join(slices.Compact(errorLines), "")
	}
	if strings.TrimSpace(output) == "" {
		return ", with no output"
	}
	return ":\n" + Tail(output, excerptLines)
}

// Tail returns the last n lines of output, indented and cut to a readable width.
func Tail(output string, n int) string {
	lines := strings.Split(strings.TrimSpace(output), "\n")
	lines = lines[max(0, len(lines)-n):]
	for i, line := range lines {
		if len(line) > excerptLineSize {
			line = strings.ToValidUTF8(line[:excerptLineSize], "") + "..."
		}
		lines[i] = "  " + printable.Line(strings.ReplaceAll(strings.TrimSuffix(line, "\r"), "\t", "  "))
	}
	return strings.Join(lines, "\n")
}
