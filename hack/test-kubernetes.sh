#!/usr/bin/env bash
# Runs the tests on each Kubernetes version.
# Usage: hack/test-kubernetes.sh [VERSION...]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
[ $# -gt 0 ] || set -- 1.30 1.31 1.32 1.33 1.34 1.36 1.37.3 1.38.0-rc.0

failed=
for version; do
  step "Kubernetes $version"
  ENVTEST_K8S_VERSION=$version make test || failed="$failed $version"
done
[ -z "$failed" ] || fail "on$failed"
