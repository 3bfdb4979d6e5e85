package cluster

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

func startItWith(verb, flag string) string {
	return fmt.Sprintf(`start it with "kcmenv %s %s"`, verb, flag)
}

// warnAsGuest warns about each of the guest's settings that only the host could honour, and
// that the host was not started with.
func (c *Cluster) warnAsGuest() {
	host := c.guest
	warn := func(problem, flag string) { c.logger.Warn(errors.New(startItWith(host.Verb, flag)), problem) }
	if c.config.Nodes > host.Nodes {
		warn(fmt.Sprintf("the attached cluster has %d simulated nodes, and not %d", host.Nodes, c.config.Nodes), fmt.Sprint("--nodes ", c.config.Nodes))
	}
	if c.config.FastNamespaceDeletion && !host.FastNamespaceDeletion {
		warn("the attached cluster lacks fast namespace deletion, other than for kcmtest.Namespace", "--fast-namespace-deletion")
	}
	if c.config.FinishPodDeletion && !host.FinishPodDeletion {
		warn("the attached cluster does not finish deleted pods, other than for kcmtest.Namespace", "--finish-pod-deletion")
	}
	if args := c.config.Manager.Args.AsStrings(nil); slices.ContainsFunc(args, func(arg string) bool { return !strings.HasPrefix(arg, "--controllers=") }) {
		c.logger.Warn(errors.New("to use them, unset UseExistingCluster and USE_EXISTING_CLUSTER"), "the controller manager's flags do nothing on an attached cluster")
	}

	// If the host has no nodes, the warning above also covers the controllers that come with nodes.
	wanted, err := controllers.Select(controllers.KnownCatalog().WithNodes(c.config.Nodes > 0 && host.Nodes > 0), c.config.Lists...)
	if err != nil {
		c.logger.Warn(err, "the attached cluster's controllers cannot be compared with those asked for")
		return
	}
	lacking := slices.DeleteFunc(wanted.Without(host.Controllers).Names(), func(name string) bool {
		return len(host.Available) > 0 && !slices.Contains(host.Available, name)
	})
	if len(lacking) > 0 {
		warn("the attached cluster lacks "+strings.Join(lacking, ", "), "--controllers "+signed("+", lacking))
	}
	// Extra controllers get no warning, since other suites may need them. The exception is
	// a default controller, which this suite must have turned off on purpose.
	unwanted := slices.DeleteFunc(controllers.Basic(), func(name string) bool { return wanted.Has(name) || !slices.Contains(host.Controllers, name) })
	if len(unwanted) > 0 {
		warn("the attached cluster also runs "+strings.Join(unwanted, ", "), "--controllers="+signed("-", unwanted))
	}
}

func signed(sign string, names []string) string {
	var terms []string
	for _, name := range names {
		terms = append(terms, sign+controllers.Aliases(name)[0])
	}
	return strings.Join(terms, ",")
}

// warnAlone warns about environment variables that have no effect on a ControllerManager
// that is used by itself.
func (c *Cluster) warnAlone() {
	warn := func(unmet bool, variable string) {
		if unmet {
			c.logger.Warn(errors.New(`use a kcmenv.Environment, or run the suite under "kcmenv inject"`), variable+" does nothing for a ControllerManager that runs alone")
		}
	}
	hosted := c.guest != nil
	warn(c.config.Nodes > 0 && (!hosted || c.guest.Nodes == 0), "KCM_NODES")
	warn(c.config.FastNamespaceDeletion && (!hosted || !c.guest.FastNamespaceDeletion), "KCM_FAST_NAMESPACE_DELETION")
	warn(c.config.FinishPodDeletion && (!hosted || !c.guest.FinishPodDeletion), "KCM_FINISH_POD_DELETION")
}
