#!/usr/bin/env bash
# Runs the tests with another controller-runtime, and leaves go.mod as it is.
# Usage: hack/test-controller-runtime.sh VERSION [ARGUMENTS OF GO TEST]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
wanted=${1:?give a version of controller-runtime, such as v0.25.3}
shift
[ $# -gt 0 ] || set -- ./...

KUBEBUILDER_ASSETS=$(hack/fetch-binaries.sh)
cp go.mod go.sum "$work"
export KUBEBUILDER_ASSETS KUBEBUILDER_CONTROLPLANE_START_TIMEOUT=2m GOFLAGS="${GOFLAGS:-} -modfile=$work/go.mod"
go get "sigs.k8s.io/controller-runtime@$wanted"
go mod tidy
step "$(go list -m sigs.k8s.io/controller-runtime)"
go test -count=1 -parallel=6 -timeout=40m "$@"
