// Package config combines struct fields, command-line flags and environment variables into one
// Config. That is read once for each start and passed by value, so the packages that receive
// it cannot change it.
package config

import (
	"cmp"
	"errors"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/binaries"
	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/logging"
)

// A Mode says which parts of a cluster kcmenv runs.
type Mode int

const (
	// Own is a cluster that kcmenv starts and runs entirely.
	Own Mode = iota
	// Existing is somebody else's cluster, with controllers of its own.
	Existing
	// Alone is somebody else's API server, beside which kcmenv runs the controllers.
	Alone
	// Injected is an API server that kcmenv runs for a launcher, which is another tool that starts
	// a control plane, such as plain envtest. The launcher runs etcd itself.
	Injected
	// Visited is a running cluster that the kcmenv command only inspects.
	// Nothing is installed there.
	Visited
)

// Fields are the settings of an Environment, of a ControllerManager by itself, or of the command.
type Fields struct {
	// Mode is the kind of cluster that the caller asks for. UseExistingCluster may turn Own or
	// Alone into Existing.
	Mode                      Mode
	UseExistingCluster        *bool
	StartTimeout, StopTimeout time.Duration
	AttachOutput              bool

	FastNamespaceDeletion, FinishPodDeletion bool
	Nodes                                    int

	Binaries binaries.Request
	// DefaultIndexURL is the value of the public package variable, which a suite may have changed.
	DefaultIndexURL string
	Manager         Manager
	Extras
}

// Manager is a ControllerManager's fields, other than its path.
type Manager struct {
	Controllers []string
	Args        *envtest.Arguments
	Out, Err    io.Writer
}

// Extras are the settings that a Fleet or the command makes, and that an
// Environment has no field for.
type Extras struct {
	// KubeContext is the context of an existing cluster, or "" for the current one.
	KubeContext string
	// Artifacts is where Stop exports the logs. ARTIFACTS overrides it.
	Artifacts string
	// Verb is the subcommand of kcmenv that starts the cluster, if any. Other processes may attach
	// to the cluster only if it is set.
	Verb string
	// FlagLists holds the --controllers of each "kcmenv inject" that a stand-in runs under, the outermost first.
	FlagLists []string
	// Logger replaces controller-runtime's logger.
	Logger *logging.Logger
}

// A Config is Fields combined with the environment variables.
type Config struct {
	Fields
	Variables
	// Lists choose the controllers. Each list is applied on top of the one before.
	Lists []controllers.List
	// KeepCluster lets a stand-in (see package standin) keep running after its launcher has ended.
	KeepCluster bool
}

// Read combines fields with the environment variables. For envtest's own variables, the precedence
// is the same as in envtest.
func Read(fields Fields) (Config, error) {
	v := ReadVariables()
	c := Config{Fields: fields, Variables: v}
	if (c.Mode == Own || c.Mode == Alone) && v.UsesExisting(fields.UseExistingCluster) {
		c.Mode = Existing
	}
	c.Lists = []controllers.List{
		{Origin: "ControllerManager.Controllers", Text: strings.Join(fields.Manager.Controllers, ",")},
		v.ControllerList(),
		flags.Given{Configured: fields.Manager.Args}.Controllers(),
	}
	// Only an Environment or a stand-in exports its logs.
	if fields.Mode == Own || fields.Mode == Injected {
		c.Artifacts = cmp.Or(v.Getenv("ARTIFACTS"), fields.Artifacts)
	}
	c.AttachOutput = fields.AttachOutput || v.Getenv("KUBEBUILDER_ATTACH_CONTROL_PLANE_OUTPUT") == "true"

	var errs [6]error
	c.FastNamespaceDeletion, errs[0] = v.boolean("KCM_FAST_NAMESPACE_DELETION", fields.FastNamespaceDeletion)
	c.FinishPodDeletion, errs[1] = v.boolean("KCM_FINISH_POD_DELETION", fields.FinishPodDeletion)
	c.StartTimeout, errs[2] = v.timeout("KUBEBUILDER_CONTROLPLANE_START_TIMEOUT", fields.StartTimeout)
	if c.Mode != Existing {
		c.StopTimeout, errs[3] = v.timeout("KUBEBUILDER_CONTROLPLANE_STOP_TIMEOUT", fields.StopTimeout)
	}
	c.Nodes, errs[4] = v.NodeCount("Nodes", fields.Nodes)
	if c.Mode == Injected {
		for i, text := range fields.FlagLists {
			c.Lists = slices.Insert(c.Lists, i, controllers.List{Origin: "--controllers", Text: text})
		}
		c.KeepCluster, errs[5] = v.boolean("KCM_KEEP_CLUSTER", false)
	}
	c.Binaries.StartTimeout = c.StartTimeout
	return c, errors.Join(errs[:]...)
}

// HasNodes reports whether nodes are simulated, which they are only if kcmenv runs the API server.
func (c Config) HasNodes() bool { return c.Nodes > 0 && (c.Mode == Own || c.Mode == Injected) }

// Output returns where a process's two streams go, given the caller's writers.
func (c Config) Output(out, err io.Writer) (io.Writer, io.Writer) {
	if !c.AttachOutput {
		return out, err
	}
	return cmp.Or[io.Writer](out, os.Stdout), cmp.Or[io.Writer](err, os.Stderr)
}
