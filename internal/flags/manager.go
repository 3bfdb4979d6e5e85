package flags

import (
	"path/filepath"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"
	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
)

// BinderPeriod is how often the volume binder goes through all claims and volumes.
const BinderPeriod = 500 * time.Millisecond

// ServerFacts is what the controllers need to know about the API server. The fields are empty if
// kcmenv did not start the server.
type ServerFacts struct {
	FeatureGates, EmulatedVersion []string
	// ServiceAccountKey is the file that the API server signs tokens with.
	ServiceAccountKey string
	// SigningCert and SigningKey are the files of a CA that the API server trusts for
	// client certificates.
	SigningCert, SigningKey string
	// ServiceRanges is the range of Service addresses, or one of each family with a comma between.
	ServiceRanges string
}

// IPFamilies returns the cluster's families, the primary one first.
func (f ServerFacts) IPFamilies() (families []corev1.IPFamily) {
	for addresses := range strings.SplitSeq(f.ServiceRanges, ",") {
		if strings.Contains(addresses, ":") {
			families = append(families, corev1.IPv6Protocol)
		} else {
			families = append(families, corev1.IPv4Protocol)
		}
	}
	return families
}

// Manager describes one kube-controller-manager process.
type Manager struct {
	Controllers controllers.Selection
	Server      ServerFacts
	Kubeconfig  string
	// Dir is a folder that the process may write to.
	Dir string
	// Secondary is set if the other process is the one to serve any port that the caller asks for,
	// so that this one must open none.
	Secondary bool
	// Nodes is set if the cluster has simulated nodes.
	Nodes bool
}

// Args returns the command line. The caller's flags override kcmenv's defaults.
func (m Manager) Args(given *envtest.Arguments) []string {
	fixed := map[string]string{"controllers": strings.Join(m.Controllers.Names(), ",")}
	if m.Secondary {
		fixed["secure-port"] = "0"
	}
	if m.Controllers.Has(controllers.GarbageCollector) {
		// The garbage collector's process already logs in as the collector, which is not allowed to
		// create a lease or a service account.
		fixed["leader-elect"] = "false"
		fixed["use-service-account-credentials"] = "false"
	}
	args := slices.DeleteFunc(given.AsStrings(m.defaults()), func(arg string) bool {
		name, _, _ := strings.Cut(strings.TrimPrefix(arg, "--"), "=")
		return fixed[name] != ""
	})
	for name, value := range fixed {
		args = append(args, "--"+name+"="+value)
	}
	slices.SortStableFunc(args, func(a, b string) int {
		nameA, _, _ := strings.Cut(a, "=")
		nameB, _, _ := strings.Cut(b, "=")
		return strings.Compare(nameA, nameB)
	})
	return args
}

func (m Manager) defaults() map[string][]string {
	defaults := map[string][]string{
		"kubeconfig":   {m.Kubeconfig},
		"secure-port":  {"0"},
		"leader-elect": {"false"},
		// The stock limit of 20 requests a second makes a large cascade take minutes.
		"kube-api-qps":   {"10000"},
		"kube-api-burst": {"10000"},
		// The volume controllers would create this folder under /usr.
		"flex-volume-plugin-dir": {filepath.Join(m.Dir, "volume-plugins")},
	}
	supply := func(wanted bool, name string, values ...string) {
		if wanted && len(values) > 0 && values[0] != "" {
			defaults[name] = values
		}
	}
	supply(true, "feature-gates", m.Server.FeatureGates...)
	supply(true, "emulated-version", m.Server.EmulatedVersion...)
	// In Kubernetes 1.35 and 1.36, passing the key is enough to turn the token controller on.
	supply(m.Controllers.Has(controllers.ServiceAccountToken), "service-account-private-key-file", m.Server.ServiceAccountKey)
	supply(m.Controllers.Has(controllers.CSRSigning), "cluster-signing-cert-file", m.Server.SigningCert)
	supply(m.Controllers.Has(controllers.CSRSigning), "cluster-signing-key-file", m.Server.SigningKey)
	supply(m.Controllers.Has(controllers.VolumeBinder), "pvclaimbinder-sync-period", BinderPeriod.String())
	// A quota on a new kind takes effect only after this period. It must not be much shorter,
	// because each recount can miss an object that is just being created.
	supply(m.Controllers.Has(controllers.ResourceQuota), "resource-quota-sync-period", "10s")
	// Simulated nodes send no heartbeats, and a pause in a debugger must not fail them.
	supply(m.Nodes && m.Controllers.Has(controllers.NodeLifecycle), "node-monitor-grace-period", "87600h")
	// These need the controller to be asked for by name. Under "*" it stays idle,
	// as it does upstream.
	supply(m.Controllers.Named(controllers.NodeIPAM), "allocate-node-cidrs", "true")
	supply(m.Controllers.Named(controllers.NodeIPAM), "cluster-cidr", "10.244.0.0/16")
	return defaults
}

// Cure returns advice on what to change when a controller was skipped because of a flag.
func Cure(controller string) string {
	switch controller {
	case controllers.ServiceAccountToken:
		return "set --service-account-private-key-file to the API server's signing key"
	case controllers.GarbageCollector:
		return "to run without it, add -gc to KCM_CONTROLLERS in place of setting --enable-garbage-collector"
	case controllers.CSRSigning:
		return "set --cluster-signing-cert-file and --cluster-signing-key-file to a CA that the API server trusts"
	default:
		return "give the API server the feature gate or API that it needs, or remove it from the list"
	}
}
