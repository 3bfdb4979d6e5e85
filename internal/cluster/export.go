package cluster

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

const exportTimeout = 10 * time.Second

// ExportLogs writes each process's log, the deletion log, and a list of what is still
// terminating into dir.
func (c *Cluster) ExportLogs(dir string) error {
	if dir == "" {
		return errors.New("export logs: no folder was given")
	}
	files := processLogs(c.reports.Guard)
	if !c.reports.Foreign {
		c.reports.Record.CatchUp()
		files["actions.log"] = joinLines(c.reports.Record.Lines())
	}
	ctx, cancel := context.WithTimeout(context.Background(), exportTimeout)
	defer cancel()
	terminating, err := c.reports.Terminating(ctx)
	if err != nil {
		terminating = []string{"unknown: " + err.Error()}
	}
	files["terminating.txt"] = joinLines(terminating)
	return writeFiles(dir, files)
}

func processLogs(guard *process.Guard) map[string]string {
	files := map[string]string{}
	for _, log := range guard.Logs() {
		files[log.Name()+".log"] = process.Redact(log.Text())
	}
	return files
}

func writeFiles(dir string, files map[string]string) error {
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return fmt.Errorf("export logs: %w", err)
	}
	for name, content := range files {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
			return fmt.Errorf("export logs: %w", err)
		}
	}
	return nil
}

func joinLines(lines []string) string {
	if len(lines) == 0 {
		return ""
	}
	return strings.Join(lines, "\n") + "\n"
}

// exportArtifacts calls export if an artifacts folder is set. A failure is only a warning,
// because CI sets ARTIFACTS for every job, and the export must not fail a passing suite.
func exportArtifacts(cfg config.Config, guard *process.Guard, logger *logging.Logger, export func(dir string) error) {
	if cfg.Artifacts == "" {
		return
	}
	// The temporary folder's name is unique among the environments that are running now.
	if err := export(filepath.Join(cfg.Artifacts, filepath.Base(guard.Dir())+time.Now().Format("-20060102-150405"))); err != nil {
		logger.Warn(err, "the logs were not exported; set ARTIFACTS to a folder that can be written to")
	}
}
