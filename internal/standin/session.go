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

	guard     *process.Guard
	listener  *net.UnixListener
	accepting chan struct{}
	stderr    io.Writer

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
	// apiServer is set for an API server's stand-in. Session.mu guards it.
	apiServer bool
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
	s := &Session{stderr: stderr, accepting: make(chan struct{}), shown: map[string]bool{}}
	if s.guard, err = process.NewGuard("", "kcmenv-"); err != nil {
		return nil, fmt.Errorf("make a temporary folder: %w; set TMPDIR to a writable one", err)
	}
	dir := filepath.Join(s.guard.Dir(), "stand-ins")
	if s.listener, err = s.guard.Listen("inject"); err != nil {
		return nil, errors.Join(err, s.guard.Close())
	}
	settings.Socket = s.listener.Addr().String()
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
		s.mu.Unlock()
		go s.listen(c)
	}
}

func (s *Session) listen(c *caller) {
	defer close(c.gone)
	defer c.conn.Close()
	folder := ""
	for decoder := json.NewDecoder(c.conn); ; {
		var m message
		if decoder.Decode(&m) != nil {
			return
		}
		s.mu.Lock()
		if s.failed = s.failed || m.Failed; m.Launched {
			c.apiServer, folder = true, m.Folder
		}
		if headline, _, _ := strings.Cut(m.Text, "\n"); m.Text != "" && !s.shown[headline] {
			s.shown[headline] = true
			fmt.Fprint(s.stderr, m.Text)
		}
		if c.apiServer {
			s.summary.add(folder, m.Found)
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
	// Stop the API servers first, because their final check for stuck objects needs etcd.
	for _, onlyAPIServers := range []bool{true, false} {
		var dismissed []*caller
		s.mu.Lock()
		for _, c := range s.callers {
			if c.apiServer || !onlyAPIServers {
				_, _ = c.conn.CloseWrite(), c.conn.SetReadDeadline(deadline) // They fail if it has gone.
				dismissed = append(dismissed, c)
			}
		}
		s.mu.Unlock()
		for _, c := range dismissed {
			<-c.gone
		}
	}
	return errors.Join(s.listener.Close(), s.guard.Close())
}

// Launched reports whether the command ran the API server's stand-in, or was kept from
// doing so by another stand-in's error. Call it after End.
func (s *Session) Launched() bool { return len(s.summary.folders) > 0 || s.failed }

// Report returns what happened in the clusters, or "" if nothing did. Call it after End.
func (s *Session) Report() string { return s.summary.String() }
