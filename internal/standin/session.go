package standin

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const (
	// endPatience is how long End waits for the stand-ins. It allows for their final check
	// for stuck objects, and for their servers' graceful shutdown.
	endPatience = 15 * time.Second
	// lateArrivals is how long a Session keeps accepting connections after its command has ended. A
	// stand-in that has already exited may still be in the socket's queue, with an error to report.
	lateArrivals = 10 * time.Millisecond
)

// A Session makes every envtest that one command starts launch stand-ins, and collects
// their messages.
type Session struct {
	// Variables are to be added to the command's environment.
	Variables []string
	// Folder holds the stand-ins.
	Folder string

	guard     *process.Guard
	listener  *net.UnixListener
	accepting chan struct{}
	stderr    io.Writer
	// artifacts is the folder for the uncut report, or "".
	artifacts string
	// outer is the socket of the Session that this one runs under, or "".
	outer string

	mu      sync.Mutex
	callers []*caller
	// shown holds the first line of each text that has been shown, to suppress repeats.
	// envtest tries a failing start five times, and does so in each package.
	shown   map[string]bool
	summary summary
	failed  bool
}

// A caller is a stand-in that has connected.
type caller struct {
	conn *net.UnixConn
	gone chan struct{}
}

// NewSession checks the settings, and prepares the stand-ins. Their messages go to stderr.
func NewSession(settings Settings, stderr io.Writer) (_ *Session, err error) {
	cfg, err := config.Read(settings.fields(""))
	if err != nil {
		return nil, err
	} else if _, err := controllers.Preselect(cfg.HasNodes(), cfg.Lists...); err != nil {
		return nil, err
	}
	program, err := os.Executable()
	if err != nil {
		return nil, err
	}
	s := &Session{stderr: stderr, accepting: make(chan struct{}), shown: map[string]bool{}, summary: newSummary(), artifacts: cfg.Artifacts}
	if s.guard, err = process.NewGuard("", "kcmenv-"); err != nil {
		return nil, fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	dir := filepath.Join(s.guard.Dir(), binaries.InjectFolder)
	if s.listener, err = s.guard.Listen("inject"); err != nil {
		return nil, errors.Join(err, s.guard.Close())
	}
	s.Folder, s.outer, settings.Socket = dir, settings.Socket, s.listener.Addr().String()
	s.Variables, err = binaries.LinkStandIns(dir, program, cfg.Getenv)
	if err := errors.Join(err, settings.write(dir)); err != nil {
		return nil, errors.Join(err, s.listener.Close(), s.guard.Close())
	}
	go s.accept()
	return s, nil
}

func (s *Session) accept() {
	defer close(s.accepting)
	for {
		conn, err := s.listener.AcceptUnix()
		if err != nil {
			return
		}
		c := &caller{conn: conn, gone: make(chan struct{})}
		s.mu.Lock()
		s.callers = append(s.callers, c)
		go s.listen(c, len(s.callers))
		s.mu.Unlock()
	}
}

func (s *Session) listen(c *caller, number int) {
	defer close(c.gone)
	defer c.conn.Close()
	folder := ""
	for decoder := json.NewDecoder(c.conn); ; {
		var m message
		if decoder.Decode(&m) != nil {
			return
		}
		s.mu.Lock()
		s.failed = s.failed || m.Failed
		if m.Launched {
			folder = m.Folder
			s.summary.folders.Insert(folder)
		}
		if headline, _, _ := strings.Cut(m.Text, "\n"); m.Text != "" && !s.shown[headline] {
			s.shown[headline] = true
			fmt.Fprint(s.stderr, m.Text)
		}
		if m.Key != "" {
			s.summary.set(source{standIn: number, folder: folder, key: m.Key}, m.Found)
		}
		s.mu.Unlock()
	}
}

// End tells the stand-ins that are still running to stop, and waits for them. With
// KCM_KEEP_CLUSTER, they only disconnect.
func (s *Session) End() error {
	_ = s.listener.SetDeadline(time.Now().Add(lateArrivals)) // It fails only for a closed listener.
	<-s.accepting
	deadline := time.Now().Add(endPatience)
	for _, c := range s.callers {
		_, _ = c.conn.CloseWrite(), c.conn.SetReadDeadline(deadline) // They fail if it has gone.
	}
	for _, c := range s.callers {
		<-c.gone
	}
	// The outer Session must not complain that nothing was launched.
	if s.Launched() {
		outer := dial(s.outer, os.Getppid())
		outer.send(message{Launched: true})
		outer.close()
	}
	return errors.Join(s.listener.Close(), s.guard.Close())
}

// Launched reports whether the command ran the API server's stand-in, or was kept from
// doing so by another stand-in's error. Call it after End.
func (s *Session) Launched() bool { return len(s.summary.folders) > 0 || s.failed }

// Report returns what happened in the clusters, or "" if nothing did. Call it after End.
func (s *Session) Report() string { return s.summary.text(s.artifacts) }
