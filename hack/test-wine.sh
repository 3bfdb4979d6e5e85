#!/usr/bin/env bash
# Runs the first test, and the tests of crashes, as Windows programs under Wine.
# The first run compiles Kubernetes for Windows.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
command -v wine >/dev/null || fail "wine is not on PATH; install it"

assets=$(KCM_SOURCES=build go run ./cmd/kcmenv use "${ENVTEST_K8S_VERSION:-1.34}" --os windows --arch amd64 -p path)
export WINEPREFIX=$work/wine WINEDEBUG=-all WINEDLLOVERRIDES='mscoree=;mshtml=' KUBEBUILDER_ASSETS=Z:$assets
export KUBEBUILDER_CONTROLPLANE_START_TIMEOUT=2m ENVTEST_INSTALLED_ONLY=1
wineboot --init

# Go needs ProcessPrng, which Wine 8.0 lacks. An older function does the same.
library=$WINEPREFIX/drive_c/windows/system32/bcryptprimitives.dll
if [ ! -e "$library" ]; then
  command -v x86_64-w64-mingw32-ld >/dev/null || fail "this Wine is too old for Go; upgrade it, or install MinGW's binutils"
  printf 'EXPORTS\nProcessPrng = advapi32.SystemFunction036\n' >"$work/exports.def"
  x86_64-w64-mingw32-ld --shared --entry=0 -o "$library" "$work/exports.def"
fi

status=0
# From Go 1.25, os.RemoveAll makes a system call that Wine 8.0 lacks.
GOTOOLCHAIN=go1.24.13 GOOS=windows GOARCH=amd64 go test -count=1 -v -p=1 -exec=wine ./examples/quickstart ./hack/windows || status=$?
wineserver --wait
exit $status
