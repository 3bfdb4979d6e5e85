//go:build unix

package standin

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kcmenv/envtest-kcm/internal/report"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

func TestASessionHearsItsStandIns(t *testing.T) {
	for name, test := range map[string]struct {
		sent     []message
		launched bool
		report   string
	}{
		"only etcd's":       {[]message{{}}, false, ""},
		"one that failed":   {[]message{{Failed: true}}, true, ""},
		"an API server's":   {[]message{{Launched: true}, {Key: "k", Found: report.Report{{Text: "lost", Cure: "wait"}}}}, true, "lost\n    Cure: wait"},
		"one that is quiet": {[]message{{Launched: true}}, true, ""},
	} {
		t.Run(name, func(t *testing.T) {
			var stderr kit.Buffer
			s, err := NewSession(Settings{Nodes: 2}, &stderr)
			kit.Must(t, err)
			settings, err := readSettings(filepath.Join(s.guard.Dir(), "stand-ins"))
			if kit.Must(t, err); settings.Nodes != 2 {
				t.Errorf("a stand-in reads %+v", settings)
			}
			// envtest tries a failing start several times.
			for attempt := range 2 {
				l := dial(settings.Socket, os.Getpid())
				fmt.Fprintf(l, "a warning\nat attempt %d\n", attempt)
				for _, m := range test.sent {
					l.send(m)
				}
				go func() {
					<-l.dismissed
					l.close()
				}()
			}
			kit.Eventually(t, func() error {
				s.mu.Lock()
				defer s.mu.Unlock()
				return kit.Unless(len(s.callers) == 2, "%d have connected", len(s.callers))
			})
			kit.Must(t, s.End())
			kit.WantText(t, s.Report(), test.report)
			if shown := stderr.Lines("a warning"); len(shown) != 1 || s.Launched() != test.launched || (s.Report() == "") != (test.report == "") {
				t.Errorf("showed %q, with launched: %t, and the report %q", shown, s.Launched(), s.Report())
			}
		})
	}
}

func TestABadSettingFailsBeforeTheCommandRuns(t *testing.T) {
	_, err := NewSession(Settings{Controllers: []string{"gcc"}}, os.Stderr)
	kit.WantError(t, err, "--controllers", `unknown controller "gcc"`)
}
