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
func TestWhatGoesUnrecordedOnAFullDiskIsNotTakenForNothing(t *testing.T) {
	t.Parallel()
	env := &kcmenv.Environment{}
	c := start(t, env)
	powerless := kit.NewClient(t, operator(t, env, "default"))
	log, err := os.Stat(filepath.Join(runDir(env), "audit.jsonl"))
	kit.Must(t, err)
	pid := serverPID(t, env, env.ControlPlane.APIServer.Path)
	limit := func(size uint64) {
		kit.Must(t, unix.Prlimit(pid, unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil))
	}
	limit(uint64(log.Size()))
	kit.WantError(t, powerless.List(t.Context(), &corev1.PodList{}), "forbidden")
	for _, size := range []uint64{uint64(log.Size()), unix.RLIM_INFINITY} {
		unseen := c.Add(kit.ConfigMap("default", "unseen"))
		limit(size)
		kit.Must(t, env.Reset(t.Context()))
		c.WantGone(unseen)
		_, err = env.Denials()
		kit.WantError(t, err, "could not write all of its audit log", "TMPDIR")
	}
	dir := t.TempDir()
	kit.Must(t, env.ExportLogs(dir))
	kit.WantText(t, kit.ReadFile(t, filepath.Join(dir, "actions.log")), "some actions are missing")
}
