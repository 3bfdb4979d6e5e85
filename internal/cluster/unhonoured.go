package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/attach"
	"github.com/kcmenv/envtest-kcm/internal/backend"
	"github.com/kcmenv/envtest-kcm/internal/config"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/logging"
	"github.com/kcmenv/envtest-kcm/internal/process"
)

// checkAsGuest compares a guest's settings with what its host has. It returns an error if the host
// lacks nodes or controllers, without which tests would only time out. It warns of the rest.
func checkAsGuest(cfg config.Config, host backend.Features, verb string, logger *logging.Logger) error {
	warn := func(problem, flag string) { logger.Warn(errors.New(attach.StartItWith(verb, flag)), problem) }
	if cfg.FastNamespaceDeletion && !host.FastNamespaceDeletion {
		warn("the attached cluster lacks fast namespace deletion, other than for kcmtest.Namespace", "--fast-namespace-deletion")
	}
	if cfg.FinishPodDeletion && !host.FinishPodDeletion {
		warn("the attached cluster does not finish deleted pods, other than for kcmtest.Namespace", "--finish-pod-deletion")
	}
	if slices.ContainsFunc(cfg.Manager.Args.AsStrings(nil), func(arg string) bool { return !strings.HasPrefix(arg, "--controllers=") }) {
		logger.Warn(errors.New("to use them, unset UseExistingCluster and USE_EXISTING_CLUSTER"), "the controller manager's flags do nothing on an attached cluster")
	}

	var problems, options []string
	if cfg.Nodes > host.Nodes {
		problems = append(problems, fmt.Sprintf("has %d simulated nodes, and not %d", host.Nodes, cfg.Nodes))
		options = append(options, fmt.Sprint("--nodes ", cfg.Nodes))
	}
	// If the host has no nodes, their flag also brings the controllers that come with them.
	wanted, err := controllers.Select(controllers.KnownCatalog().WithNodes(cfg.Nodes > 0 && host.Nodes > 0), cfg.Lists...)
	if err != nil {
		logger.Warn(err, "the attached cluster's controllers cannot be compared with those asked for")
	}
	lacking := slices.DeleteFunc(wanted.Without(host.Controllers).Names(), func(name string) bool {
		return len(host.Available) > 0 && !slices.Contains(host.Available, name)
	})
	if len(lacking) > 0 {
		problems = append(problems, "lacks "+strings.Join(lacking, ", "))
		options = append(options, "--controllers "+signed("+", lacking))
	}
	// Extra controllers get no warning, since other suites may need them. The exception is
	// a default controller, which this suite must have turned off on purpose.
	unwanted := slices.DeleteFunc(controllers.Basic(), func(name string) bool { return wanted.Has(name) || !slices.Contains(host.Controllers, name) })
	if len(unwanted) > 0 && err == nil {
		warn("the attached cluster also runs "+strings.Join(unwanted, ", "), "--controllers="+signed("-", unwanted))
	}
	if len(problems) > 0 {
		return fmt.Errorf("the attached cluster %s; %s", strings.Join(problems, ", and "), attach.StartItWith(verb, strings.Join(options, " ")))
	}
	return nil
}

// warnOfServerFlags names the API server's flags that a guest sets and its host lacks. That is no
// error, since envtest ignores them on an existing cluster, and a suite may not need them there.
func warnOfServerFlags(wanted []string, host attach.Description, logger *logging.Logger) {
	var options []string
	for _, flag := range flags.Lacking(wanted, host.ServerFlags) {
		options = append(options, "--apiserver-flag "+process.Quote(flag))
	}
	// Under inject, the flags are those of another suite, and the command cannot add any.
	if len(options) > 0 && host.Verb != "inject" {
		logger.Warn(errors.New(attach.StartItWith(host.Verb, strings.Join(options, " "))), "the attached cluster's API server lacks flags that this suite sets")
	}
}

func signed(sign string, names []string) string {
	var terms []string
	for _, name := range names {
		terms = append(terms, sign+controllers.Aliases(name)[0])
	}
	return strings.Join(terms, ",")
}

// warnAsForeigner tells of the settings that have no effect on a cluster that kcmenv did not start.
func warnAsForeigner(cfg config.Config, logger *logging.Logger) {
	if cfg.FastNamespaceDeletion || cfg.FinishPodDeletion {
		logger.Info("FastNamespaceDeletion and FinishPodDeletion do not apply to an existing cluster")
	}
	if cfg.Nodes > 0 {
		logger.Warn(errors.New(`its own nodes run its pods; for simulated ones, start it with "kcmenv up --nodes N"`), "Nodes and KCM_NODES do nothing on an existing cluster")
	}
}

// warnAlone warns about environment variables that have no effect on a ControllerManager
// that is used by itself.
func warnAlone(cfg config.Config, cluster backend.Features, logger *logging.Logger) {
	warn := func(unmet bool, variable string) {
		if unmet {
			logger.Warn(errors.New(`use a kcmenv.Environment, or run the suite under "kcmenv inject"`), variable+" does nothing for a ControllerManager that runs alone")
		}
	}
	warn(cfg.Nodes > 0 && cluster.Nodes == 0, "KCM_NODES")
	warn(cfg.FastNamespaceDeletion && !cluster.FastNamespaceDeletion, "KCM_FAST_NAMESPACE_DELETION")
	warn(cfg.FinishPodDeletion && !cluster.FinishPodDeletion, "KCM_FINISH_POD_DELETION")
}
