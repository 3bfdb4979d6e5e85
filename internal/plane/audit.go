package plane

import (
	"errors"
	"os"
	"path/filepath"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// Unrecorded is the message that says what is lost when the caller has configured auditing.
const Unrecorded = "the API server's audit flags are set, so the controllers' actions and RBAC denials go unrecorded"

// Audit is an audit log, and the flags that make the API server write it.
type Audit struct {
	Log   *audit.Log
	flags map[string]string
}

// openAudit returns kcmenv's audit log. If the caller has configured auditing, that log is absent,
// and there are no flags.
func openAudit(guard *process.Guard, logger *logging.Logger, given flags.Given) (Audit, error) {
	if given.Decided(flags.AuditFlags()...) {
		logger.Info(Unrecorded)
		return Audit{Log: CallersAudit()}, nil
	}
	policy := filepath.Join(guard.Dir(), "audit-policy.yaml")
	if err := os.WriteFile(policy, audit.Policy(), 0o600); err != nil {
		return Audit{}, err
	}
	serverLog, err := guard.Log(binaries.APIServer)
	if err != nil {
		return Audit{}, err
	}
	paths := audit.Paths{Events: filepath.Join(guard.Dir(), "audit.jsonl"), ServerLog: serverLog.Path()}
	log, err := audit.Open(paths)
	return Audit{Log: log, flags: flags.Audit(policy, paths.Events)}, err
}

// CallersAudit stands for an audit log that kcmenv leaves alone, because the caller has configured it.
func CallersAudit() *audit.Log {
	return audit.Absent(errors.New("the API server's audit flags are set; remove them, or read that audit log"))
}

// OpenAudit returns the audit log for Start. The caller must close it.
func (p *Plane) OpenAudit(guard *process.Guard, logger *logging.Logger) (Audit, error) {
	return openAudit(guard, logger, p.serverFlags())
}

// OpenLaunchersAudit returns the audit log for Launch. The caller must close it.
func OpenLaunchersAudit(guard *process.Guard, logger *logging.Logger, args []string) (Audit, error) {
	return openAudit(guard, logger, flags.FromCommandLine(args))
}
