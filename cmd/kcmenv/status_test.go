//go:build unix

package main

import (
	"errors"
	"strings"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestALongStepKeepsToOneLineOfATerminal(t *testing.T) {
	t.Parallel()
	var screen kit.Buffer
	ticked, failure := make(chan struct{}), errors.New("the step's own")
	done := make(chan error)
	go func() {
		done <- terminalStatus{binaries.PlainStatus{Out: &screen}}.During("building etcd", func() error {
			<-ticked
			return failure
		})
	}()
	kit.Eventually(t, func() error {
		return kit.Unless(strings.Count(screen.String(), "\rkcmenv: building etcd ") > 1, "the line is not redrawn: %q", &screen)
	})
	close(ticked)
	if err, shown := <-done, screen.String(); !errors.Is(err, failure) || strings.Index(shown, "\n") != len(shown)-1 {
		t.Errorf("got %v and %q, want the step's error and one line", err, shown)
	}
}
