#!/usr/bin/env bash
# Runs the tests again and again, every fifth time with all cores busy, and
# checks that no run leaves a process or a file. Any Kubernetes versions are taken in turn.
# Usage: hack/test-stability.sh [RUNS [VERSION...]]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
chmod 755 "$work"
export TMPDIR=$work/tmp
mkdir "$TMPDIR"

runs=${1:-10} versions=("${@:2}")
for run in $(seq "$runs"); do
  if ((${#versions[@]} > 0)); then
    export ENVTEST_K8S_VERSION=${versions[(run - 1) % ${#versions[@]}]}
  fi
  load=()
  ((run % 5 != 0)) || keep_cores_busy
  step "run $run${ENVTEST_K8S_VERSION:+ on $ENVTEST_K8S_VERSION}, with ${#load[@]} busy loops"
  make test || fail "run $run"
  ((${#load[@]} == 0)) || kill "${load[@]}"
  left=$(ls -A "$TMPDIR" && { pgrep -fl "$TMPDIR" || true; })
  [ -z "$left" ] || fail "run $run left: $left"
done
