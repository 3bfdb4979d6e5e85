package logging_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/go-logr/logr/funcr"

	"github.com/kcmenv/envtest-kcm/internal/logging"
)

func TestALoggerWhoseTestHasEndedFailsNothing(t *testing.T) {
	ended := funcr.New(func(_, _ string) { panic("Log in goroutine after Test has completed") }, funcr.Options{})
	var stderr strings.Builder
	logger := logging.To(ended, &stderr)
	logger.Info("first")
	logger.Error(errors.New("failure"), "second")
	logger.Warn(errors.New("reason"), "third")
	if text := stderr.String(); strings.Count(text, "the logger given to SetLogger has failed") != 1 || !strings.Contains(text, "third: reason") {
		t.Errorf("got %q, want the warning, and the logger's failure once", text)
	}
}
