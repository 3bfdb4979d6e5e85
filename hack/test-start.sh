#!/usr/bin/env bash
# Follows docs/start.md in a new kubebuilder project, with HEAD installed from a clone, from a git URL
# and from a module zip. The changes and the spec are read from that page. Needs zip.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"
unset KUBEBUILDER_ASSETS

# Prints the page's block of code that has a text.
block() {
  awk -v text="$1" '/^```/ { if (inside && index(code, text)) printf "%s", code; inside = !inside; code = ""; next } { code = code $0 "\n" }' "$root/docs/start.md"
}

# Changes a file as the diff on standard input says. A line of dots separates its hunks.
change() {
  local content line before='' after=''
  content=$(cat "$1")
  while IFS= read -r line; do
    case $line in
      ' ...')
        [[ $content == *"$before"* ]] || fail "$1 lacks: $before"
        content=${content/"$before"/"$after"} before='' after=''
        ;;
      -*) before+=${line#?}$'\n' ;;
      +*) after+=${line#?}$'\n' ;;
      *) before+=${line#?}$'\n' after+=${line#?}$'\n' ;;
    esac
  done < <(cat && echo ' ...')
  printf '%s\n' "$content" >"$1"
}

# Adds kcmenv, from a folder or at a version, to a copy of the project, and runs its tests.
follow() {
  cp -R "$work/shop" "$work/$1"
  cd "$work/$1"
  block 'kcmtest.Manager(GinkgoT()' | change internal/controller/suite_test.go
  block 'package controller' >internal/controller/settle_test.go
  if [ -d "$2" ]; then
    go mod edit -replace "$module=$2"
    block 'ENVTEST ?=' | sed "\$s|.*|+\tgo -C $2 build -o \$(ENVTEST) ./cmd/kcmenv|" | change Makefile
  else
    go get "$module/kcmenv@$2"
    block 'ENVTEST ?=' | change Makefile
  fi
  go mod tidy
  make test
  go test -count=1 ./internal/controller -v -ginkgo.focus 'come and go' | grep '1 Passed' || fail "the spec did not run"
}

step scaffolding
export CONTROLLER_TOOLS_VERSION=v0.23.0
GOBIN=$work/tools go install sigs.k8s.io/kubebuilder/v4@v4.16.0
mkdir "$work/shop"
cd "$work/shop"
"$work/tools/kubebuilder" init --domain example.com --repo example.com/shop
"$work/tools/kubebuilder" create api --group shop --version v1 --kind Cart --resource --controller --make=false

step "from a clone"
git clone -q "$root" "$work/checkout"
(follow clone "$work/checkout")

step "from a git URL"
(
  serve_from_git
  follow git "$(git -C "$root" rev-parse HEAD)"
)

step "from a module zip"
serve_module
follow zip "$version"
step passed
