# Sourced by the other scripts: goes to the module's root, and makes $work, a
# folder that is removed on exit.
# shellcheck shell=bash
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
root=$PWD
module=github.com/kcmenv/envtest-kcm
work=$(mktemp -d)
trap 'chmod -R u+w "$work"; rm -rf "$work"' EXIT

step() { printf '\n== %s\n' "$*" >&2; }

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# Starts a busy loop for each core, and adds their ids to $load. Each ends with the script, however that ends.
keep_cores_busy() {
  for _ in $(seq "$(getconf _NPROCESSORS_ONLN)"); do
    (while kill -0 $$ 2>/dev/null; do :; done) &
    load+=($!)
  done
}

# Serves HEAD as a module zip from a folder, ahead of the usual proxy, and sets $version.
serve_module() {
  version=v0.0.0-$(TZ=UTC git -C "$root" log -1 --abbrev=12 --date=format-local:%Y%m%d%H%M%S --format=%cd-%h)
  local dir=$work/proxy/$module/@v
  mkdir -p "$dir"
  # A module zip has no nested modules, and no entries for folders.
  git -C "$root" archive --prefix="$module@$version/" HEAD | tar -x -C "$work"
  git -C "$root" ls-files '*/go.mod' | while read -r nested; do rm -r "$work/$module@$version/$(dirname "$nested")"; done
  (cd "$work" && zip -qrD "$dir/$version.zip" "$module@$version")
  cp "$work/$module@$version/go.mod" "$dir/$version.mod"
  echo "{\"Version\": \"$version\"}" >"$dir/$version.info"
  echo "$version" >"$dir/list"
  GOPROXY="file://$work/proxy,$(go env GOPROXY)"
  export GOPROXY GONOSUMDB=$module
}

# Has Go fetch the module from this repository, as from a git URL. Go remembers where a module came
# from, so this gets a module cache of its own, which takes the dependencies from the usual one where it can.
serve_from_git() {
  GOPROXY="file://$(go env GOMODCACHE)/cache/download,$(go env GOPROXY)"
  export GOPROXY GOMODCACHE=$work/modules GOPRIVATE=$module GOFLAGS="${GOFLAGS:-} -trimpath"
  export GIT_CONFIG_COUNT=1 GIT_CONFIG_KEY_0="url.file://$root.insteadOf" GIT_CONFIG_VALUE_0="https://$module" GIT_ALLOW_PROTOCOL=file
}
