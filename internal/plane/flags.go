package plane

import (
	"cmp"
	"path/filepath"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/flags"
)

func (p *Plane) serverFlags() flags.Given {
	return flags.Given{Configured: p.server().Configure(), Legacy: p.server().Args}
}

func (p *Plane) etcdFlags() flags.Given {
	return flags.Given{Configured: p.etcd().Configure(), Legacy: p.etcd().Args}
}

func watchFlags(l *ledger, args *envtest.Arguments, names ...string) {
	for _, name := range names {
		track(l, func() envtest.Arg { return args.Get(name) }, func(arg envtest.Arg) { args.SetRaw(name, arg) })
	}
}

// watchLegacyArgs adds the deprecated Args fields, and the flags that they set, to a ledger.
// envtest moves those flags into Configure, with their templates rendered for one launch only.
func (p *Plane) watchLegacyArgs(l *ledger) {
	watch(l, &p.server().Args, &p.etcd().Args)
	for _, given := range []flags.Given{p.serverFlags(), p.etcdFlags()} {
		watchFlags(l, given.Configured, given.LegacyNames()...)
	}
}

// supply sets flags, which Stop restores.
func (p *Plane) supply(args *envtest.Arguments, values map[string]string) {
	for name, value := range values {
		watchFlags(&p.lent, args, name)
		args.Set(name, value)
	}
}

func (p *Plane) facts() flags.ServerFacts {
	if len(p.parts) == 0 {
		return flags.ServerFacts{}
	}
	var ca *authority
	if p.signer != nil {
		ca = p.signer.authority
	}
	facts := factsOf(p.serverFlags(), ca)
	facts.ServiceAccountKey = cmp.Or(facts.ServiceAccountKey, filepath.Join(p.server().CertDir, "sa-signer.key"))
	return facts
}
