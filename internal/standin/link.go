package standin

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/cure"
	"github.com/kcmenv/envtest-kcm/internal/explain"
)

// sendPatience keeps a Session that is suspended from holding up the cluster.
const sendPatience = time.Second

// A message goes from a stand-in to its Session, as a line of JSON. The record is sent
// as it is made, because a launcher may stop its server with SIGKILL.
type message struct {
	// Launched is set in an API server's first message. Folder is the launcher's, which for Go is the package's.
	Launched bool   `json:",omitempty"`
	Folder   string `json:",omitempty"`
	// Failed is set if the stand-in ends with an error.
	Failed bool `json:",omitempty"`
	// Text is to be shown at once, and the rest only if the command fails.
	Text         string            `json:",omitempty"`
	Note, Action string            `json:",omitempty"`
	Habit        *habit            `json:",omitempty"`
	Found        *explain.Findings `json:",omitempty"`
}

type habit struct {
	Cause, Cure   string
	OftenHarmless bool
}

// A link is how a stand-in reaches a person: through its Session if it has one.
type link struct {
	launcher int
	// dismissed is closed once the Session's command has ended.
	dismissed chan struct{}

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
		_, _ = io.Copy(io.Discard, conn) // A Session says nothing, and only hangs up.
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

func (l *link) awaitDismissal(ctx context.Context, patience time.Duration) {
	if l.connected() {
		select {
		case <-ctx.Done():
		case <-l.dismissed:
		case <-time.After(patience):
		}
	}
}

func (l *link) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.conn != nil {
		_, l.conn = l.conn.Close(), nil
	}
}

// send reports whether a Session has been sent the message.
func (l *link) send(m message) bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	if m.Launched {
		m.Folder, _ = os.Getwd() // It is only a label.
	}
	return l.conn != nil && l.conn.SetWriteDeadline(time.Now().Add(sendPatience)) == nil && json.NewEncoder(l.conn).Encode(m) == nil
}

// Write shows a text at once.
func (l *link) Write(text []byte) (int, error) {
	if !l.send(message{Text: string(text)}) {
		l.show(cure.ForShell(string(text)))
	}
	return len(text), nil
}

// show is for a stand-in with no Session. envtest discards a server's output, so the
// text also goes to the launcher's own standard error, where /proc allows that.
func (l *link) show(text string) {
	fmt.Fprint(os.Stderr, text)
	own, _ := os.Stderr.Stat()
	out, _ := os.Stdout.Stat()
	// envtest gives both streams the null device, or one pipe when it asks for help.
	if !os.SameFile(own, out) {
		return
	}
	theirs, err := os.OpenFile(fmt.Sprintf("/proc/%d/fd/2", l.launcher), os.O_WRONLY|syscall.O_NONBLOCK|syscall.O_NOCTTY, 0)
	if err != nil {
		return
	}
	defer theirs.Close()
	// In a regular file, the launcher would write over the text. A launcher that has gone has left its id to others.
	if info, err := theirs.Stat(); err == nil && !info.Mode().IsRegular() && !os.SameFile(info, own) && os.Getppid() == l.launcher {
		fmt.Fprint(theirs, text)
	}
}

// Action implements audit.Listener.
func (l *link) Action(action audit.Action) { l.send(message{Action: action.String()}) }

// Habit implements audit.Listener. With no Session, nothing knows whether the tests will fail.
func (l *link) Habit(h audit.Habit) {
	if !l.send(message{Habit: &habit{Cause: h.String(), Cure: h.Cure, OftenHarmless: h.OftenHarmless}}) && !h.OftenHarmless {
		l.show(cure.ForShell(fmt.Sprintf("kcmenv: %s; cure: %s\n", h, h.Cure)))
	}
}
