package standin

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/printable"
	"github.com/kcmenv/envtest-kcm/internal/report"
)

// sendPatience limits each send, so that a suspended Session cannot block the cluster.
const sendPatience = time.Second

// A message goes from a stand-in to its Session, as one line of JSON. Each finding
// is sent as soon as it is made, because a launcher may stop the stand-in with SIGKILL.
type message struct {
	// Launched is set in the first message from an API server's stand-in. Folder is then
	// the launcher's working directory, which for a Go test is the package's folder.
	Launched bool   `json:",omitempty"`
	Folder   string `json:",omitempty"`
	// Failed is set if the stand-in ends with an error.
	Failed bool `json:",omitempty"`
	// Text is shown at once, and Found only if the command fails. Found replaces what this stand-in
	// has sent with the same Key before.
	Text, Key string        `json:",omitempty"`
	Found     report.Report `json:",omitempty"`
}

// A link carries a stand-in's messages to the user, through the Session if there is one.
type link struct {
	launcher int
	// dismissed is closed once the Session's command has ended.
	dismissed chan struct{}
	// shown holds the findings that have been shown without a Session.
	shown sync.Map

	mu   sync.Mutex
	conn net.Conn
}

func dial(socket string, launcher int) *link {
	l := &link{launcher: launcher, dismissed: make(chan struct{})}
	if socket == "" {
		return l
	}
	conn, err := net.Dial("unix", socket)
	if err != nil {
		return l
	}
	l.conn = conn
	go func() {
		defer close(l.dismissed)
		_, _ = io.Copy(io.Discard, conn) // A Session sends nothing; it only hangs up.
	}()
	return l
}

func (l *link) connected() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.conn != nil
}

func (l *link) isDismissed() bool {
	select {
	case <-l.dismissed:
		return true
	default:
		return false
	}
}

func (l *link) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn != nil {
		_, l.conn = l.conn.Close(), nil
	}
}

// send sends a message to the Session. It reports false if there is no Session or the send fails.
func (l *link) send(m message) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if m.Launched {
		m.Folder, _ = os.Getwd() // It is only a label.
	}
	return l.conn != nil && l.conn.SetWriteDeadline(time.Now().Add(sendPatience)) == nil && json.NewEncoder(l.conn).Encode(m) == nil
}

// Write shows text to the user at once.
func (l *link) Write(text []byte) (int, error) {
	if !l.send(message{Text: string(text)}) {
		l.show(cure.ForShell(string(text)))
	}
	return len(text), nil
}

// show prints text for a stand-in that has no Session. envtest discards a server's output,
// so show also writes to the launcher's own standard error, where /proc allows that.
func (l *link) show(text string) {
	fmt.Fprint(os.Stderr, text)
	own, _ := os.Stderr.Stat()
	out, _ := os.Stdout.Stat()
	// When envtest hides the output, both streams are the same file: the null device, or a
	// single pipe when it runs --help.
	if !os.SameFile(own, out) {
		return
	}
	theirs, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", l.launcher), os.O_WRONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return
	}
	defer theirs.Close()
	// Skip a regular file, where the launcher would overwrite the text. Also check that the
	// launcher is still alive, since another process may have reused its id.
	if info, err := theirs.Stat(); err == nil && !info.Mode().IsRegular() && !os.SameFile(info, own) && os.Getppid() == l.launcher {
		fmt.Fprint(theirs, text)
	}
}

// report sends findings to the Session. Without one, nothing will learn whether the tests fail. So
// what the garbage collector has surely done to a test is shown at once, and the rest is dropped.
func (l *link) report(key string, found report.Report) {
	if l.send(message{Key: key, Found: found}) {
		return
	}
	for _, e := range found {
		if e.Topic != report.Habits && (e.Topic != report.Missed || e.Evidence != report.Hurt) {
			continue
		}
		if _, repeated := l.shown.LoadOrStore(e.Text, true); !repeated {
			l.show(cure.ForShell(printable.Cap(fmt.Sprintf("kcmenv: %s; cure: %s\n", e.Text, e.Cure))))
		}
	}
}
