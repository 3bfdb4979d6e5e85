#!/bin/sh
# Prints a folder with all five binaries, fit for KUBEBUILDER_ASSETS.
# Usage: hack/fetch-binaries.sh [VERSION]
set -eu
# "<2.0" takes the newest installed, and needs the network only if there is none.
version=${1:-${ENVTEST_K8S_VERSION:-<2.0}}
case ${KCM_BIN_DIR:-/} in /*) ;; *) KCM_BIN_DIR=$PWD/$KCM_BIN_DIR ;; esac
cd "$(dirname "$0")/.."
KCM_NODES=1 go run ./cmd/kcmenv use -p path "$version"
echo
