#!/usr/bin/env bash
# Builds Kubernetes for other platforms, and adds the binaries and their checksums
# to a folder that can be served as KCM_RELEASE_URL.
# Usage: hack/build-mirror.sh FOLDER VERSION OS/ARCH...
if [ $# -lt 3 ]; then
  echo "Usage: $0 FOLDER VERSION OS/ARCH..., such as: $0 mirror 1.34.3 darwin/arm64" >&2
  exit 2
fi
mkdir -p "$1" && mirror=$(cd "$1" && pwd) || exit
version=$2
shift 2
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"

for platform; do
  step "Kubernetes $version for $platform"
  # --force keeps whatever is on this machine's disk out of the mirror.
  built=$(KCM_SOURCES=build KCM_NODES=1 go run ./cmd/kcmenv use "$version" --force \
    --os "${platform%/*}" --arch "${platform#*/}" --bin-dir "$work" -p path)
  release=$(basename "$built")
  folder=$mirror/v${release%-*-*}/bin/$platform
  mkdir -p "$folder"
  # etcd is left out, because it comes from envtest's archives.
  for binary in "$built"/kube*; do
    name=$(basename "$binary")
    cp "$binary" "$folder"
    (cd "$folder" && shasum -a 256 "$name" >"$name.sha256")
  done
  echo "$folder"
done
