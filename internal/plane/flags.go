package plane

import (
	"cmp"
	"os"
	"path/filepath"
	"strings"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/audit"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	"github.com/kcmenv/envtest-kcm/internal/kube"
	"github.com/kcmenv/envtest-kcm/internal/ledger"
)

func (p *Plane) serverFlags() flags.Given {
	return flags.Given{Configured: p.server().Configure(), Legacy: p.server().Args}
}

func (p *Plane) etcdFlags() flags.Given {
	return flags.Given{Configured: p.etcd().Configure(), Legacy: p.etcd().Args}
}

func watchFlags(l *ledger.Ledger, args *envtest.Arguments, names ...string) {
	for _, name := range names {
		ledger.Track(l, func() envtest.Arg { return args.Get(name) }, func(arg envtest.Arg) { args.SetRaw(name, arg) })
	}
}

// watchLegacyArgs covers the deprecated Args, which envtest moves into Configure, rendered for one launch.
func (p *Plane) watchLegacyArgs(l *ledger.Ledger) {
	ledger.Watch(l, &p.server().Args, &p.etcd().Args)
	for _, given := range []flags.Given{p.serverFlags(), p.etcdFlags()} {
		watchFlags(l, given.Configured, given.LegacyNames()...)
	}
}

// supply sets flags until Stop.
func (p *Plane) supply(args *envtest.Arguments, values map[string]string) {
	for name, value := range values {
		watchFlags(&p.lent, args, name)
		args.Set(name, value)
	}
}

// enableAudit returns nil if the caller has configured auditing.
func (p *Plane) enableAudit(o Options) (*audit.Log, error) {
	if p.serverFlags().Decided(flags.AuditFlags()...) {
		o.Logger.Info("the API server's audit flags are set, so the controllers' actions and RBAC denials go unrecorded")
		return nil, nil
	}
	policy, log := filepath.Join(o.Guard.Dir(), "audit-policy.yaml"), filepath.Join(o.Guard.Dir(), "audit.jsonl")
	if err := os.WriteFile(policy, audit.Policy(), 0o600); err != nil {
		return nil, err
	}
	p.supply(p.server().Configure(), flags.Audit(policy, log))
	return audit.NewLog(log, o.Record)
}

// collectorGroups are those of a real cluster, where RBAC grants the collector its role.
func (p *Plane) collectorGroups() []string {
	groups := kube.ServiceAccountGroups("kube-system")
	modes := strings.Join(p.server().Configure().Get("authorization-mode").Get([]string{"RBAC"}), ",")
	if !strings.Contains(modes, "RBAC") {
		groups = append(groups, kube.AdminGroup)
	}
	return groups
}

// Facts returns what the API server's flags say now, or nothing if it is not ours.
func (p *Plane) Facts() flags.ServerFacts {
	if len(p.parts) == 0 {
		return flags.ServerFacts{}
	}
	given := p.serverFlags()
	facts := flags.ServerFacts{
		FeatureGates:      given.Values("feature-gates"),
		EmulatedVersion:   given.Values("emulated-version"),
		ServiceRanges:     given.Value("service-cluster-ip-range"),
		ServiceAccountKey: cmp.Or(given.Value("service-account-signing-key-file"), filepath.Join(p.server().CertDir, "sa-signer.key")),
	}
	if p.signer != nil {
		facts.SigningCert, facts.SigningKey = p.signer.certFile, p.signer.keyFile
	}
	return facts
}
