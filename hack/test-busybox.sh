#!/usr/bin/env bash
# Tests the clean-up scripts under BusyBox's shell, which is /bin/sh on Alpine. Needs busybox.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"

busybox=$(command -v busybox) || fail "busybox is not on PATH"
ln -s "$busybox" "$work/sh"
go test -count=1 ./internal/process -shell "$work/sh"
