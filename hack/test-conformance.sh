#!/usr/bin/env bash
# For Linux: runs Kubernetes' own conformance specs for the garbage collector,
# namespaces, Deployments, DaemonSets and disruption budgets on simulated nodes.
# The first build of the specs takes several minutes. It needs unshare and ip.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
{ command -v unshare && command -v ip; } >/dev/null || fail "install util-linux and iproute2"

KUBEBUILDER_ASSETS=$(hack/fetch-binaries.sh "${ENVTEST_K8S_VERSION:-1.34}")
export KUBEBUILDER_ASSETS
version=$("$KUBEBUILDER_ASSETS/kube-apiserver" --version)
version=${version#Kubernetes v}
go build -o "$work/" ./cmd/kcmenv ./hack/noimage

step "building the specs of Kubernetes $version"
mkdir "$work/specs"
cd "$work/specs"
export GOFLAGS=-mod=mod GOWORK=off
upstream=$(go list -m -f '{{.GoMod}}' "k8s.io/kubernetes@v$version")
{
  printf 'module throwaway\n\n%s\n\nrequire k8s.io/kubernetes v%s\n' "$(grep '^go ' "$upstream")" "$version"
  sed -n "s|^\t\(k8s.io/[a-z-]*\) => ./staging/.*|replace \1 => \1 v0.${version#1.}|p" "$upstream"
} >go.mod
cat >specs_test.go <<'GO'
package specs

import (
	"flag"
	"os"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	_ "k8s.io/kubernetes/test/e2e/apimachinery"
	_ "k8s.io/kubernetes/test/e2e/apps"
	"k8s.io/kubernetes/test/e2e/framework"
)

func TestMain(m *testing.M) {
	framework.RegisterCommonFlags(flag.CommandLine)
	framework.RegisterClusterFlags(flag.CommandLine)
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)
	os.Exit(m.Run())
}

func TestConformance(t *testing.T) {
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(t, "conformance", suite, reporter)
}
GO
CGO_ENABLED=0 go test -c -trimpath -vet=off -o "$work/specs.test" .

# Other specs dial pods, so these run where there is nothing but loopback.
step "running them"
focus='\[sig-(api-machinery\] (Garbage collector|Namespaces|OrderedNamespaceDeletion)|apps\] (Deployment|Daemon set|DisruptionController)) .*\[Conformance\]'
unshare --map-root-user --net sh -ec 'ip link set lo up; exec "$@"' sh \
  "$work/kcmenv" run --nodes 3 --controllers +accounts -- \
  "$work/noimage" ':(404|non-?existent)$' \
  "$work/specs.test" -test.timeout=1h -ginkgo.focus="$focus" -ginkgo.fail-on-empty -ginkgo.no-color -ginkgo.silence-skips "$@"
