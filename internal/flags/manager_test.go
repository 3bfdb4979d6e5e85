package flags_test

import (
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"sigs.k8s.io/controller-runtime/pkg/envtest"

	"github.com/kcmenv/envtest-kcm/internal/controllers"
	"github.com/kcmenv/envtest-kcm/internal/flags"
	kit "github.com/kcmenv/envtest-kcm/internal/testkit"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func TestCommandLines(t *testing.T) {
	cluster := flags.ServerFacts{ServiceAccountKey: "sa.key", SigningCert: "ca.crt", SigningKey: "ca.key"}
	for name, test := range map[string]struct {
		list    string
		cluster flags.ServerFacts
		user    *envtest.Arguments
	}{
		"default": {"", cluster, envtest.EmptyArguments()},
		"needy":   {"+accounts,+storage,+csrsigning,+nodeipam,+svm", cluster, envtest.EmptyArguments()},
		"overridden": {
			"", flags.ServerFacts{FeatureGates: []string{"A=true"}, EmulatedVersion: []string{"1.33"}},
			envtest.EmptyArguments().Set("secure-port", "10257").Enable("leader-elect").Disable("kube-api-qps").Append("feature-gates", "B=false").Append("controllers", "job"),
		},
	} {
		selection, err := controllers.Select(controllers.KnownCatalog(), controllers.List{Text: test.list}, flags.Given{Configured: test.user}.Controllers())
		kit.Must(t, err)
		collector, others := selection.Split()
		got := ""
		for _, m := range []flags.Manager{{Controllers: collector, Secondary: true}, {Controllers: others}} {
			m.Server, m.Kubeconfig, m.Dir = test.cluster, "kubeconfig", "dir"
			got += "kube-controller-manager\n  " + filepath.ToSlash(strings.Join(m.Args(test.user), "\n  ")) + "\n"
		}
		golden := filepath.Join("testdata", name+".golden")
		if *update {
			kit.Must(t, os.WriteFile(golden, []byte(got), 0o644))
		}
		if got != kit.ReadFile(t, golden) {
			t.Errorf("%s differs from:\n%s", golden, got)
		}
	}
}

func TestCallersControllersFlagKeepsItsUpstreamMeaning(t *testing.T) {
	user := flags.Given{Configured: envtest.EmptyArguments().Set("controllers", "-garbagecollector,*")}
	selection, err := controllers.Select(controllers.KnownCatalog(), user.Controllers())
	if err != nil || selection.Has(controllers.GarbageCollector) || !selection.Has("job-controller") {
		t.Errorf("got %v, %v; want all but the collector", selection.Names(), err)
	}
}

func TestEtcdTimingYieldsToTheCaller(t *testing.T) {
	for name, test := range map[string]struct {
		user flags.Given
		want int
	}{
		"untouched": {flags.Given{Configured: envtest.EmptyArguments().Set("other", "1")}, 2},
		"set":       {flags.Given{Configured: envtest.EmptyArguments().Set("heartbeat-interval", "500")}, 0},
		"appended":  {flags.Given{Configured: envtest.EmptyArguments().Append("election-timeout", "5000")}, 0},
		"disabled":  {flags.Given{Configured: envtest.EmptyArguments().Disable("election-timeout")}, 0},
		"legacy":    {flags.Given{Configured: envtest.EmptyArguments(), Legacy: []string{"--election-timeout", "5000"}}, 0},
	} {
		if got := flags.Etcd(test.user); len(got) != test.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestEstablishingIsLeftToUsOnlyWhereThatIsSafe(t *testing.T) {
	for name, test := range map[string]struct {
		args  []string
		minor int
		want  bool
	}{
		"untouched":                                {[]string{"--endpoint-reconciler-type=none"}, 34, true},
		"the caller's count":                       {[]string{"--apiserver-count", "1"}, 34, false},
		"the count's other use":                    {[]string{"--endpoint-reconciler-type=master-count"}, 34, false},
		"an unknown version":                       {nil, 0, false},
		"a version that may have dropped the flag": {nil, 99, false},
	} {
		if got := flags.LeaveEstablishing(flags.FromCommandLine(test.args), test.minor); len(got) > 0 != test.want {
			t.Errorf("%s: got %v", name, got)
		}
	}
}

func TestPodsFirst(t *testing.T) {
	for _, test := range []struct {
		version string
		cluster flags.ServerFacts
		want    bool
	}{
		{"1.32.3", flags.ServerFacts{}, false},
		{"v1.33.0", flags.ServerFacts{}, true},
		{"1.34.3", flags.ServerFacts{EmulatedVersion: []string{"kube=1.32"}}, false},
		{"1.32.3", flags.ServerFacts{FeatureGates: []string{"A=false, OrderedNamespaceDeletion=true"}}, true},
		{"1.33.4", flags.ServerFacts{FeatureGates: []string{"kube:OrderedNamespaceDeletion=false"}}, false},
	} {
		if got := flags.PodsFirst(test.version, test.cluster, envtest.EmptyArguments()); got != test.want {
			t.Errorf("%+v: got %t", test, got)
		}
	}
	on, off := flags.ServerFacts{FeatureGates: []string{"OrderedNamespaceDeletion=true"}}, "OrderedNamespaceDeletion=false"
	for _, manager := range []*envtest.Arguments{
		envtest.EmptyArguments().Set("feature-gates", off), envtest.EmptyArguments().Append("feature-gates", off), envtest.EmptyArguments().Disable("feature-gates"),
	} {
		if flags.PodsFirst("1.32.3", on, manager) {
			t.Errorf("the API server's gate won over the manager's %v", manager.AsStrings(nil))
		}
	}
}

func TestWhatNodesAddToCommandLines(t *testing.T) {
	server := flags.ServerFacts{FeatureGates: []string{"A=true"}, EmulatedVersion: []string{"1.33"}, ServiceRanges: "fd00::/108,10.0.0.0/24"}
	kit.WantText(t, strings.Join(flags.Scheduler("file", server), " "), "--feature-gates=A=true", "--emulated-version=1.33", "--secure-port=0")
	if got := fmt.Sprint(server.IPFamilies(), flags.ServerFacts{}.IPFamilies()); got != "[IPv6 IPv4] [IPv4]" {
		t.Errorf("got the families %s", got)
	}
	all, err := controllers.Select(controllers.KnownCatalog(), controllers.List{Text: "*"})
	kit.Must(t, err)
	for _, nodes := range []bool{false, true} {
		if args := (flags.Manager{Controllers: all, Nodes: nodes}).Args(envtest.EmptyArguments()); strings.Contains(fmt.Sprint(args), "--node-monitor-grace-period") != nodes {
			t.Errorf("with nodes %t, got %v", nodes, args)
		}
	}
}

// k8s.io/component-helpers/nodedeclaredfeatures/features, and the defaults in pkg/features/kube_features.go.
func TestNodeFeatures(t *testing.T) {
	const usual = "ExtendWebSocketsToKubelet InPlacePodLevelResourcesVerticalScaling InPlacePodVerticalScalingInitContainers"
	for _, test := range []struct {
		version string
		server  flags.ServerFacts
		want    string
	}{
		{"v1.35.4", flags.ServerFacts{}, ""},
		{"v1.36.0", flags.ServerFacts{}, usual + " RestartAllContainersOnContainerExits"},
		{"v1.37.3", flags.ServerFacts{EmulatedVersion: []string{"1.35"}}, ""},
		{"v1.37.3", flags.ServerFacts{FeatureGates: []string{"RestartAllContainersOnContainerExits=false,VolumeBindMountOptions=true"}}, usual + " VolumeBindMountOptions"},
		{
			"v1.38.0-rc.0", flags.ServerFacts{FeatureGates: []string{"DRANodeAllocatableResources=true"}},
			"DRAExtraNodeAllocatableResources DRAOptionalNodeOperations " + usual + " InPlacePodVerticalScalingMemoryBackedVolumes RestartAllContainersOnContainerExits",
		},
	} {
		if got := strings.Join(test.server.NodeFeatures(test.version), " "); got != test.want {
			t.Errorf("%s with %+v: got %q, want %q", test.version, test.server, got, test.want)
		}
	}
}
