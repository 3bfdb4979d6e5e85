package process

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
)

const (
	maxLogRead = 32 << 20
	logSuffix  = ".log"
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
	file, err := os.OpenFile(filepath.Join(g.dir, name+logSuffix), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	log := &Log{name: name, file: file, teeMu: &g.teeMu}
	g.logs = append(g.logs, log)
	return log, nil
}

// ReadLog adds the log of another process's Guard to this one's.
func (g *Guard) ReadLog(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.logs = append(g.logs, &Log{name: strings.TrimSuffix(filepath.Base(path), logSuffix), file: file})
	return nil
}

// Logs returns the logs made so far.
func (g *Guard) Logs() []*Log {
	g.mu.Lock()
	defer g.mu.Unlock()
	return slices.Clone(g.logs)
}

// Name returns the program's name.
func (l *Log) Name() string { return l.name }

// Path returns the log's file.
func (l *Log) Path() string { return l.file.Name() }

// Text returns the log, or the last 32 MiB of a longer one.
func (l *Log) Text() string { return l.From(0) }

// Size returns the offset at which the next output will begin.
func (l *Log) Size() int64 {
	info, err := l.file.Stat()
	if err != nil {
		return 0
	}
	return info.Size()
}

// From returns the log from an offset on.
func (l *Log) From(offset int64) string {
	end := l.Size()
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
