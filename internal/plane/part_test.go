package plane

import (
	"fmt"
	"os"
	"syscall"
	"testing"
)

// controller-runtime reports that as ErrProcessDone up to v0.23, and then as ESRCH.
func TestAProcessThatHasJustExitedIsStopped(t *testing.T) {
	for cause, fails := range map[error]bool{os.ErrProcessDone: false, syscall.ESRCH: false, syscall.EPERM: true} {
		p := part{stop: func() error { return fmt.Errorf("unable to signal: %w", cause) }}
		if err := p.finish(); (err != nil) != fails {
			t.Errorf("after %q, got %v", cause, err)
		}
	}
}
