#!/usr/bin/env bash
# Checks that Settle is never early, with and without nodes, first idle and then with all cores busy.
# An even seed uses controller-runtime's priority queue.
# Usage: hack/test-settle.sh [ROUNDS OF EACH OF THE FOUR [SEED]]
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
rounds=${1:-250} seed=${2:-1}
KUBEBUILDER_ASSETS=$(hack/fetch-binaries.sh)
export KUBEBUILDER_ASSETS
go test -c -o "$work/kcmtest.test" ./kcmenv/kcmtest

play() { "$work/kcmtest.test" -test.run=TestSettleIsNeverEarly -test.v -test.timeout=0 -rounds="$rounds" -seed="$1"; }

step "idle"
play "$seed"
step "with all cores busy"
keep_cores_busy
play $((seed + 1))
