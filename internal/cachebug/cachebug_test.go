package cachebug

import (
	"strings"
	"testing"
)

func TestWarning(t *testing.T) {
	for server, cure := range map[string]string{
		"v1.30.0": "", "v1.31.0": "1.31.8", "1.31.7": "1.31.8", "v1.31.8": "", "v1.32.3+k3s1": "1.32.4",
		"v1.32.0-rc.1": "1.32.4", "v1.32.4": "", "v1.33.0": "", "unknown": "",
	} {
		got := Warning(server)
		if (got == "") != (cure == "") || !strings.Contains(got, cure) {
			t.Errorf("%s: got %q, want the cure %q", server, got, cure)
		}
	}
}
