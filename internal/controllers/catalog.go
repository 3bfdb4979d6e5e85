// Package controllers knows the controllers of kube-controller-manager: their names,
// the lists that choose them, and whether one is at work. It does no I/O.
package controllers

import (
	"errors"
	"regexp"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/util/sets"
)

// Canonical names of the controllers that kcmenv treats specially.
const (
	GarbageCollector       = "garbage-collector-controller"
	Namespace              = "namespace-controller"
	PVCProtection          = "persistentvolumeclaim-protection-controller"
	PVProtection           = "persistentvolume-protection-controller"
	VACProtection          = "volumeattributesclass-protection-controller"
	ServiceAccount         = "serviceaccount-controller"
	ServiceAccountToken    = "serviceaccount-token-controller"
	RootCAPublisher        = "root-ca-certificate-publisher-controller"
	ClusterRoleAggregation = "clusterrole-aggregation-controller"
	CSRSigning             = "certificatesigningrequest-signing-controller"
	VolumeBinder           = "persistentvolume-binder-controller"
	NodeIPAM               = "node-ipam-controller"
	NodeLifecycle          = "node-lifecycle-controller"
	EndpointSlice          = "endpointslice-controller"
	ResourceQuota          = "resourcequota-controller"

	storageMigrator = "storage-version-migrator-controller"
	suffix          = "-controller"
)

// aliases lists the controllers of Kubernetes 1.30 to 1.38, with their other names. The binary
// accepts most of those names, but its --help omits them.
var aliases = map[string][]string{
	"bootstrap-signer-controller":                    {"bootstrapsigner"},
	"certificatesigningrequest-approving-controller": {"csrapproving"},
	"certificatesigningrequest-cleaner-controller":   {"csrcleaner"},
	CSRSigning:                                 {"csrsigning"},
	"cloud-node-lifecycle-controller":          nil,
	ClusterRoleAggregation:                     nil,
	"cronjob-controller":                       nil,
	"daemonset-controller":                     nil,
	"deployment-controller":                    nil,
	"device-taint-eviction-controller":         nil,
	"disruption-controller":                    nil,
	"endpoints-controller":                     {"endpoint"},
	EndpointSlice:                              nil,
	"endpointslice-mirroring-controller":       {"endpointslicemirroring"},
	"ephemeral-volume-controller":              nil,
	"evictionrequest-controller":               nil,
	GarbageCollector:                           {"gc", "garbagecollector"},
	"horizontal-pod-autoscaler-controller":     {"horizontalpodautoscaling"},
	"imperative-eviction-responder-controller": nil,
	"job-controller":                           nil,
	"kube-apiserver-serving-clustertrustbundle-publisher-controller": nil,
	"legacy-serviceaccount-token-cleaner-controller":                 {"legacy-service-account-token-cleaner"},
	Namespace:               nil,
	NodeIPAM:                {"nodeipam"},
	NodeLifecycle:           {"nodelifecycle"},
	"node-route-controller": {"route"},
	"persistentvolume-attach-detach-controller": {"attachdetach"},
	VolumeBinder:                                  nil,
	"persistentvolume-expander-controller":        nil,
	PVProtection:                                  {"pv-protection"},
	PVCProtection:                                 {"pvc-protection"},
	"pod-garbage-collector-controller":            {"podgc"},
	"podcertificaterequest-cleaner-controller":    nil,
	"podgroup-protection-controller":              nil,
	"replicaset-controller":                       nil,
	"replicationcontroller-controller":            nil,
	"resourceclaim-controller":                    {"resource-claim-controller"},
	"resourcepoolstatusrequest-controller":        nil,
	"resourcequota-controller":                    nil,
	RootCAPublisher:                               {"root-ca-cert-publisher"},
	"selinux-warning-controller":                  nil,
	"service-cidr-controller":                     nil,
	"service-lb-controller":                       {"service"},
	"service-serving-signer-controller":           nil,
	ServiceAccount:                                nil,
	ServiceAccountToken:                           nil,
	"statefulset-controller":                      nil,
	storageMigrator:                               {"svm"},
	"storageversion-garbage-collector-controller": {"storage-version-gc"},
	"taint-eviction-controller":                   nil,
	"token-cleaner-controller":                    {"tokencleaner"},
	"ttl-after-finished-controller":               nil,
	"ttl-controller":                              nil,
	"validatingadmissionpolicy-status-controller": nil,
	VACProtection:                                 nil,
}

// A Preset is a name for several controllers.
type Preset struct {
	Name        string
	Controllers []string
}

// Basic returns the controllers that run by default without nodes. Every version has them.
func Basic() []string { return []string{Namespace, GarbageCollector, PVCProtection} }

// A Catalog is the set of controllers that a kube-controller-manager has.
type Catalog struct {
	names        sets.Set[string]
	offByDefault sets.Set[string]
	nodes        bool
}

// WithNodes returns the catalog for a cluster that has simulated nodes, or has none.
func (c Catalog) WithNodes(nodes bool) Catalog {
	c.nodes = nodes
	return c
}

// Presets returns the presets, the default first. With nodes, the default includes what pods need.
func (c Catalog) Presets() []Preset {
	basic := Preset{"default", Basic()}
	accounts := Preset{"accounts", []string{ServiceAccount, ServiceAccountToken, RootCAPublisher, ClusterRoleAggregation}}
	storage := Preset{"storage", []string{PVProtection, VolumeBinder, "ephemeral-volume-controller", VACProtection}}
	workloads := Preset{"workloads", []string{
		"deployment-controller", "replicaset-controller", "replicationcontroller-controller",
		"statefulset-controller", "daemonset-controller", "job-controller", "cronjob-controller",
		"ttl-after-finished-controller", "disruption-controller",
	}}
	if c.nodes {
		endpoints := []string{"endpoints-controller", EndpointSlice, "endpointslice-mirroring-controller"}
		basic.Controllers = slices.Concat(basic.Controllers, accounts.Controllers, workloads.Controllers, storage.Controllers, endpoints)
	}
	return []Preset{basic, accounts, storage, workloads}
}

// KnownCatalog returns every controller that kcmenv knows of, for use when there
// is no binary to ask.
func KnownCatalog() Catalog {
	return Catalog{
		names:        sets.KeySet(aliases),
		offByDefault: sets.New("bootstrap-signer-controller", "selinux-warning-controller", "token-cleaner-controller"),
	}
}

var (
	allControllers = regexp.MustCompile(`All controllers:\s+((?:[a-z0-9-]+,\s+)*[a-z0-9-]+)`)
	offControllers = regexp.MustCompile(`Disabled-by-default controllers:\s+((?:[a-z0-9-]+,\s+)*[a-z0-9-]+)`)
)

// ParseCatalog reads the output of kube-controller-manager --help.
func ParseCatalog(help string) (Catalog, error) {
	names := func(list *regexp.Regexp) sets.Set[string] {
		match := list.FindStringSubmatch(help)
		if match == nil {
			return nil
		}
		return sets.New(Words(match[1])...)
	}
	catalog := Catalog{names: names(allControllers), offByDefault: names(offControllers)}
	if len(catalog.names) == 0 {
		return Catalog{}, errors.New("its --help lists no controllers; is it really kube-controller-manager?")
	}
	return catalog, nil
}

// Names returns the canonical names, sorted.
func (c Catalog) Names() []string { return sets.List(c.names) }

// Aliases returns the other names of a controller, its shortest usual one first.
func Aliases(canonical string) []string {
	return append(slices.Clone(aliases[canonical]), strings.TrimSuffix(canonical, suffix))
}

// canonical returns the controller that a lower-case word names, if any.
func (c Catalog) canonical(word string) (string, bool) {
	// A controller's own name takes precedence over another controller's alias.
	for _, name := range []string{word, word + suffix} {
		if c.names.Has(name) {
			return name, true
		}
	}
	for name := range c.names {
		if slices.Contains(aliases[name], word) || slices.Contains(aliases[name], strings.TrimSuffix(word, suffix)) {
			return name, true
		}
	}
	return "", false
}
