package kcmenv_test

import (
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"
	corev1 "k8s.io/api/core/v1"

	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
	"github.com/kcmenv/envtest-kcm/kcmenv"
)

// A limit on the size of its files is, to the API server, a disk that fills up.
func TestDenialsThatWentUnrecordedAreAnError(t *testing.T) {
	t.Parallel()
	for name, test := range map[string]struct {
		room  int64
		freed bool
	}{"still full": {room: -1}, "full for a while": {room: 100, freed: true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			env := &kcmenv.Environment{}
			start(t, env)
			powerless := kit.NewClient(t, operator(t, env, "default"))
			log, err := os.Stat(filepath.Join(runDir(env), "audit.jsonl"))
			kit.Must(t, err)
			pid := serverPID(t, env, env.ControlPlane.APIServer.Path)
			limit := func(size uint64) {
				kit.Must(t, unix.Prlimit(pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil))
			}
			limit(uint64(log.Size() + test.room))
			for range 30 {
				kit.WantError(t, powerless.List(t.Context(), &corev1.PodList{}), "forbidden")
			}
			if test.freed {
				limit(unix.RLIM_INFINITY)
			}
			_, err = env.Denials()
			kit.WantError(t, err, "could not write all of its audit log", "TMPDIR")
			dir := t.TempDir()
			kit.Must(t, env.ExportLogs(dir))
			kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), "some actions are missing")
		})
	}
}
