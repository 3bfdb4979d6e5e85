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

// ExportLogs writes each process's log, the record, and what is still terminating.
func (c *Cluster) ExportLogs(dir string) error {
	if dir == "" {
		return errors.New("export logs: no folder was given")
	}
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("export logs: %w", err)
	}
	c.syncRecord()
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

// terminating keeps to what the caller has asked about where the rest belongs to other
// people. It does not explain such an object again, which could take listing every kind.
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

// exportArtifacts only warns, because CI sets ARTIFACTS for every job, and a suite that passes must not fail over it.
func (c *Cluster) exportArtifacts() {
	if c.config.Artifacts == "" || c.guard == nil || c.config.Host == config.Alone || c.config.Host == config.Visited {
		return
	}
	// The guarded folder's name is unique among the environments that run now.
	if err := c.ExportLogs(filepath.Join(c.config.Artifacts, filepath.Base(c.guard.Dir())+time.Now().Format("-20060102-150405"))); err != nil {
		c.logger.Warn(err, "the logs were not exported; set ARTIFACTS to a folder that can be written to")
	}
}
