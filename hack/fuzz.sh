#!/usr/bin/env bash
# Fuzzes each parser. Go keeps a failing input under testdata/, where it is a test.
# Usage: hack/fuzz.sh [TIME FOR EACH]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"

KUBEBUILDER_ASSETS=$(hack/fetch-binaries.sh)
export KUBEBUILDER_ASSETS
for target in controllers/FuzzSelect binaries/FuzzSelector binaries/FuzzIndex binaries/FuzzArchive rbac/FuzzManifests; do
  step "$target"
  # By default, a minute goes on shrinking each new input.
  go test -run='^$' -fuzz="^${target#*/}\$" -fuzztime="${1:-3m}" -fuzzminimizetime=20x "./internal/${target%/*}"
done
