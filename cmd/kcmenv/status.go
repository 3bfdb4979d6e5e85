package main

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/schollz/progressbar/v3"
	"golang.org/x/term"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/cure"
)

func newStatus(stderr io.Writer, variables config.Variables) binaries.Status {
	plain := binaries.PlainStatus{Out: stderr}
	if file, ok := stderr.(*os.File); ok && term.IsTerminal(int(file.Fd())) && variables.Getenv("TERM") != "dumb" {
		return terminalStatus{plain}
	}
	return plain
}

// terminalStatus draws a bar for each download, and a clock for each long step.
type terminalStatus struct{ binaries.PlainStatus }

// During keeps to one line, which it redraws every second.
func (s terminalStatus) During(doing string, step func() error) error {
	// The padding covers what is left of a longer time, as when 2m0s follows 1m59s.
	draw := func(elapsed time.Duration) { fmt.Fprintf(s.Out, "\rkcmenv: %s %-6s", doing, elapsed) }
	draw(0)
	defer fmt.Fprintln(s.Out)
	return binaries.Ticking(time.Second, step, draw)
}

func (s terminalStatus) Transfer(name string, size int64) io.WriteCloser {
	if size == 0 {
		size = -1
	}
	return bar{progressbar.NewOptions64(size,
		progressbar.OptionSetWriter(s.Out),
		progressbar.OptionSetDescription(name),
		progressbar.OptionShowBytes(true),
		progressbar.OptionSetWidth(20),
		progressbar.OptionThrottle(100*time.Millisecond),
		progressbar.OptionSetRenderBlankState(true),
		progressbar.OptionOnCompletion(func() { fmt.Fprintln(s.Out) }),
	)}
}

type bar struct{ *progressbar.ProgressBar }

// Close leaves a broken download's bar where it stopped, and does not fill it.
func (b bar) Close() error {
	if b.IsFinished() {
		return nil
	}
	return b.Exit()
}

// shellWorded rewords the advice in each message, which must come in a single Write.
type shellWorded struct{ out io.Writer }

func (w shellWorded) Write(message []byte) (int, error) {
	_, err := io.WriteString(w.out, cure.ForShell(string(message)))
	return len(message), err
}
