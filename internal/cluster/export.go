package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const exportTimeout = 10 * time.Second

// ExportLogs writes each process's log, the deletion log, and a list of what is still
// terminating into dir.
func (c *Cluster) ExportLogs(dir string) error {
	if dir == "" {
		return errors.New("export logs: no folder was given")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("export logs: %w", err)
	}
	c.log.Sync()
	files := map[string]string{}
	if !c.Foreign() {
		files["actions.log"] = joinLines(c.record.Lines())
	}
	for _, log := range c.guard.Logs() {
		files[log.Name()+".log"] = process.Redact(log.Text())
	}
	if c.client != nil {
		ctx, cancel := context.WithTimeout(context.Background(), exportTimeout)
		defer cancel()
		terminating, err := c.terminating(ctx)
		if err != nil {
			terminating = fmt.Sprintln("unknown:", err)
		}
		files["terminating.txt"] = terminating
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			return fmt.Errorf("export logs: %w", err)
		}
	}
	return nil
}

// terminating describes the objects that are still terminating. A cluster that kcmenv did
// not start also holds other people's objects, so there it covers only kcmtest's namespaces
// and the objects that a wait has timed out on. For those objects it reuses the wait's
// explanation, because a new one could require listing every kind.
func (c *Cluster) terminating(ctx context.Context) (string, error) {
	if !c.Foreign() {
		return c.explainer().Terminating(ctx, []string{metav1.NamespaceAll}, nil)
	}
	c.mu.Lock()
	explained := slices.Clone(c.explained)
	c.mu.Unlock()
	return c.explainer().Terminating(ctx, c.namespaces.Live(), explained)
}

func joinLines(lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	return strings.Join(lines, "\n") + "\n"
}

// exportArtifacts exports the logs if an artifacts folder is set. A failure is only a warning,
// because CI sets ARTIFACTS for every job, and the export must not fail a passing suite.
func (c *Cluster) exportArtifacts() {
	if c.config.Artifacts == "" || c.guard == nil || c.config.Mode == config.Alone || c.config.Mode == config.Visited {
		return
	}
	// The temporary folder's name is unique among the environments that are running now.
	if err := c.ExportLogs(filepath.Join(c.config.Artifacts, filepath.Base(c.guard.Dir())+time.Now().Format("-20060102-150405"))); err != nil {
		c.logger.Warn(err, "the logs were not exported; set ARTIFACTS to a folder that can be written to")
	}
}
