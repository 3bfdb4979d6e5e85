#!/usr/bin/env bash
# Checks that Interrupt finds each bug and passes each fix, first idle and then with all cores busy.
# Usage: hack/test-interrupt.sh [REPEATS OF THE FIXES]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
repeats=${1:-20}
KUBEBUILDER_ASSETS=$(hack/fetch-binaries.sh)
export KUBEBUILDER_ASSETS
go test -c -o "$work/interrupted.test" ./kcmenv/kcmtest/interrupted

play() {
  "$work/interrupted.test" -test.v -test.timeout=0 -test.run=TestEachBugIsFound
  "$work/interrupted.test" -test.v -test.timeout=0 -test.run=TestNoFixRaisesAnAlarm -test.count="$repeats"
}

step "idle"
play
step "with all cores busy"
keep_cores_busy
play
