# Tools are pinned here, not in go.mod, whose requirements every user inherits.
GOLANGCI_LINT ?= go run github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v2.15.0

TESTFLAGS ?=
BENCH ?= .
ROUNDS ?= 5

# KUBEBUILDER_ASSETS may lack kube-controller-manager, so the store is always asked.
WITH_BINARIES = KUBEBUILDER_ASSETS="$$(hack/fetch-binaries.sh)" && export KUBEBUILDER_ASSETS &&

# Many control planes start at once, perhaps on a busy machine.
export KUBEBUILDER_CONTROLPLANE_START_TIMEOUT ?= 2m

.PHONY: example test bench lint

example:
	$(WITH_BINARIES) go test -count=1 -v ./examples/deletion

# The tests often wait for controllers, so more than cores run at once, but an idle cluster costs CPU time too.
# The longest packages go first.
test:
	$(WITH_BINARIES) go test -count=1 -p=3 -parallel=3 -timeout=40m $(TESTFLAGS) ./kcmenv/... ./...

bench:
	$(WITH_BINARIES) go test -run='^$$' -bench='$(BENCH)' -benchtime=$(ROUNDS)x -timeout=2h ./kcmenv

lint:
	go build ./...
	go vet ./...
	$(GOLANGCI_LINT) run ./...
	cd testdata/ginkgo && go vet ./... && $(GOLANGCI_LINT) run ./...
	cd testdata/unchanged && go vet ./... && $(GOLANGCI_LINT) run ./...
