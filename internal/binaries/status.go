package binaries

import (
	"fmt"
	"io"
	"time"
)

// heartbeat is how often a log is told that a long step still runs. Some CI systems end a silent job.
const heartbeat = time.Minute

// Status tells a person what a fetch is doing.
type Status interface {
	// Say writes a message. Any lines after its first are indented already.
	Say(message string)
	// Transfer announces a download, and returns a writer that is given its
	// bytes. size is -1 when unknown.
	Transfer(name string, size int64) io.WriteCloser
	// During announces a step that may take minutes, runs it, and meanwhile shows how long it has taken.
	During(doing string, step func() error) error
}

// PlainStatus reports in whole lines, for logs.
type PlainStatus struct{ Out io.Writer }

// Say writes the message in a single Write.
func (s PlainStatus) Say(message string) { _, _ = fmt.Fprintln(s.Out, "kcmenv:", message) }

// Transfer writes one line.
func (s PlainStatus) Transfer(name string, size int64) io.WriteCloser {
	if size >= 1<<20 {
		name += fmt.Sprintf(" (%d MiB)", size>>20)
	}
	s.Say("downloading " + name)
	return discard{io.Discard}
}

// During writes one line, and another for each minute that the step takes.
func (s PlainStatus) During(doing string, step func() error) error {
	s.Say(doing)
	return Ticking(heartbeat, step, func(elapsed time.Duration) { s.Say(fmt.Sprintf("still %s (%s)", doing, elapsed)) })
}

// Ticking runs step, and calls tick at each interval until it returns.
func Ticking(interval time.Duration, step func() error, tick func(elapsed time.Duration)) error {
	done := make(chan error, 1)
	go func() { done <- step() }()
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	for began := time.Now(); ; {
		select {
		case err := <-done:
			return err
		case <-ticker.C:
			tick(time.Since(began).Round(time.Second))
		}
	}
}

type discard struct{ io.Writer }

func (discard) Close() error { return nil }
