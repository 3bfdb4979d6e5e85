// Package plane runs the control plane, which here is etcd and the API server, and installs CRDs
// and webhooks. It is the only package that changes envtest's structs.
//
// It can start both processes through envtest, attach to an API server that is already running,
// or run just the API server for a "launcher": another tool, such as plain envtest, that
// supplies the command line.
package plane

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	apiextensionsv1 "k8s.io/apiextensions-apiserver/pkg/apis/apiextensions/v1"
	"k8s.io/client-go/rest"
	clientconfig "sigs.k8s.io/controller-runtime/pkg/client/config"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/kube"
)

// A Plane is the control plane of one run of an Environment, from Start to Stop. It holds the
// Environment's envtest fields, and fills them in as envtest does.
type Plane struct {
	env envtest.Environment
	// filled tracks the fields that callers read back, even after Stop. The next run reverts them,
	// because their paths, certificates and resource versions would spoil it.
	filled ledger
	// lent tracks the fields that make sense only during this run, such as its
	// folders. Stop reverts them.
	lent ledger
	// previous is where the run before this one listened.
	previous addresses

	crdsInFiles, installed []*apiextensionsv1.CustomResourceDefinition
	// parts is etcd and the API server, and is empty unless Start has run.
	parts  []*part
	signer *signer
	// headStart is nil if Start returns only once the API server is healthy.
	headStart *headStart
	// fellOver is set if this run failed after its head start, and cautious if the run before did.
	fellOver, cautious bool
	// adopted is set if the Plane is attached to a cluster that another kcmenv process runs.
	adopted bool
}

// New returns a Plane for the caller's fields. If they were used before, previous is the Plane of
// that run, and New reverts what it filled in.
func New(fields envtest.Environment, previous *Plane) *Plane {
	p := &Plane{env: fields}
	if previous != nil {
		p.previous, p.cautious = addressesOf(fields), previous.fellOver
		previous.env = fields
		previous.filled.revert()
		p.env = previous.env
	}
	env, crds, hooks := &p.env, &p.env.CRDInstallOptions, &p.env.WebhookInstallOptions
	watch(&p.filled, &env.Config)
	watch(&p.filled, &crds.Scheme)
	watch(&p.filled, &crds.WebhookOptions)
	watch(&p.filled, &hooks.LocalServingPort)
	watch(&p.filled, &hooks.LocalServingHost, &hooks.LocalServingCertDir, &env.ControlPlane.KubectlPath)
	watch(&p.filled, &env.KubeConfig, &hooks.LocalServingCAData)
	watchSlice(&p.filled, &env.CRDs)
	watchSlice(&p.filled, &crds.CRDs)
	watchSlice(&p.filled, &crds.Paths)
	watchSlice(&p.filled, &hooks.MutatingWebhooks)
	watchSlice(&p.filled, &hooks.ValidatingWebhooks)
	return p
}

// Fields returns the caller's fields as they are now.
func (p *Plane) Fields() envtest.Environment { return p.env }

// Seal marks the end of the start. Any later change to the fields is the caller's,
// and is not reverted.
func (p *Plane) Seal() {
	p.filled.seal()
	p.lent.seal()
}

// Attach uses the API server of the Config field, or else of the usual kubeconfig.
func (p *Plane) Attach(kubeContext string) (_ Server, err error) {
	if p.env.Config == nil {
		if p.env.Config, err = clientconfig.GetConfigWithContext(kubeContext); err != nil {
			return Server{}, fmt.Errorf("find the existing cluster: %w; set KUBECONFIG or the Config field", err)
		}
	}
	admin, collector := p.env.Config, rest.CopyConfig(p.env.Config)
	collector.Impersonate = rest.ImpersonationConfig{UserName: kube.CollectorUser}
	// envtest's way of writing a kubeconfig would lose whatever the config keeps in files
	// or gets from a plugin.
	if len(p.env.KubeConfig) == 0 {
		p.env.KubeConfig, err = kube.EncodeConfigs(map[string]*rest.Config{"envtest": admin}, "envtest")
	}
	server := Server{Admin: admin, Own: admin, Collector: collector, Manager: admin, Facts: p.facts}
	if p.env.ControlPlane.APIServer != nil {
		server.Flags = p.serverFlags().Typed()
	}
	return server, err
}

// Adopt notes that another kcmenv process runs the attached cluster.
func (p *Plane) Adopt() { p.adopted = true }

// SetConfig replaces the administrator's config in the caller's fields.
func (p *Plane) SetConfig(admin *rest.Config) { p.env.Config = admin }

// Halted reports whether the test has stopped both processes through envtest's own methods.
func (p *Plane) Halted() bool {
	return len(p.parts) > 0 && !slices.ContainsFunc(p.parts, (*part).runs)
}

// Stop ends the processes that Start ran, and reports any that had died.
func (p *Plane) Stop() error {
	var errs []error
	for _, part := range slices.Backward(p.parts) {
		errs = append(errs, part.finish())
	}
	p.lent.revert()
	return errors.Join(errs...)
}

func (p *Plane) server() *envtest.APIServer { return p.env.ControlPlane.GetAPIServer() }

func (p *Plane) etcd() *envtest.Etcd {
	p.env.ControlPlane.Etcd = cmp.Or(p.env.ControlPlane.Etcd, &envtest.Etcd{})
	return p.env.ControlPlane.Etcd
}
