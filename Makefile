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

# The tests mostly wait for controllers, so more of them than cores can run at once.
test:
	$(WITH_BINARIES) go test -count=1 -parallel=6 -timeout=20m $(TESTFLAGS) ./...

bench:
	$(WITH_BINARIES) go test -run='^$$' -bench='$(BENCH)' -benchtime=$(ROUNDS)x -timeout=2h ./kcmenv

lint:
	go build ./...
	go vet ./...
	$(GOLANGCI_LINT) run ./...
	cd testdata/ginkgo && go vet ./... && $(GOLANGCI_LINT) run ./...
	cd testdata/unchanged && go vet ./... && $(GOLANGCI_LINT) run ./...
