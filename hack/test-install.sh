#!/usr/bin/env bash
# Installs HEAD from outside the checkout, from a clone as the manual says, from a
# git URL and from a module zip, and runs the main job with the library and with
# the command. Needs zip.
# shellcheck source=hack/lib.sh
. "$(dirname "$0")/lib.sh"

# Makes a module at the dependency floor, adds kcmenv from a folder or at a
# version, and checks that nothing was raised.
try_install() {
  mkdir "$work/$1"
  cd "$work/$1"
  go mod init example.com/operator
  go mod edit -go=1.24.0 -toolchain=none -require=sigs.k8s.io/controller-runtime@v0.22.4
  printf 'package deletion\n\nimport (\n\t_ "sigs.k8s.io/controller-runtime"\n\t_ "sigs.k8s.io/controller-runtime/pkg/envtest"\n)\n' >operator.go
  go mod tidy
  built() { go list -deps -f '{{with .Module}}{{.Path}} {{.Version}} {{if .Main}}{{.GoVersion}}{{end}}{{end}}' . | sort -u; }
  built >before

  cp "$root/examples/deletion/deletion_test.go" .
  if [ -d "$2" ]; then
    go mod edit -replace "$module=$2"
    GOBIN=$PWD go -C "$2" install ./cmd/kcmenv
  else
    go get "$module/kcmenv@$2" 2>&1 | tee got
    GOBIN=$PWD go install "$module/cmd/kcmenv@$2"
  fi
  go mod tidy 2>&1 | tee -a got
  if grep -E 'upgraded|toolchain' got go.mod || ! built | diff before -; then
    fail "installing raised a requirement"
  fi
  go test -count=1 .
  ./kcmenv version
  ./kcmenv run -- sh -ec 'kubectl create namespace shop; kubectl delete namespace shop --timeout=1m'
}

# Does what a kubebuilder project's Dockerfile does, where the clone cannot be seen.
# The argument is the command of its step that downloads the modules.
docker_build() {
  local context status=0
  context=$(mktemp -d "$work/context.XXXXXX")
  mv "$work/checkout" "$work/hidden"
  cp go.mod go.sum "$context"
  (cd "$context" && sh -c "$1" && cp "$OLDPWD"/{go.mod,go.sum,*.go} . && go build .) || status=$?
  mv "$work/hidden" "$work/checkout"
  return "$status"
}

step "from a clone"
git clone -q . "$work/checkout"
(
  try_install clone "$work/checkout"
  if docker_build "go mod download"; then fail "the manual says that a replace line breaks docker-build, but it does not"; fi
  docker_build "$(sed -n 's/^+RUN //p' "$root/docs/start.md")"
)

step "from a git URL"
(
  serve_from_git
  try_install git "$(git rev-parse HEAD)"
)

step "from a module zip"
serve_module
try_install zip "$version"
