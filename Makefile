# Go and Python are the only prerequisites. On Debian and Ubuntu the rest is installed as needed.

PYTHON ?= python3
# Outside the checkout, so that the guest image and the tools are fetched once for all clones.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/forkd-dev

GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
VENV := $(CACHE)/venv-$(firstword $(shell cksum python/requirements-dev.txt))
E2B_NPM_VERSION := 2.52.0
NPM := $(CACHE)/npm-$(E2B_NPM_VERSION)
KUBERNETES_VERSION := 1.34.3
SEAWEEDFS_VERSION := 4.18
CLUSTER := $(CACHE)/cluster-$(KUBERNETES_VERSION)-$(SEAWEEDFS_VERSION)
# The last release, whose data directories must open.
RELEASE_COMMIT := 023d792
RELEASE := $(CACHE)/release-$(RELEASE_COMMIT)
GO_BUILD := CGO_ENABLED=0 go build -trimpath -ldflags='-s -w'

# The shipped templates that tests use. Their packages are fetched beforehand, since tests run offline.
TEMPLATES := python-data

export FORKD_TEST_ASSETS := $(CACHE)/data
export FORKD_TEST_WHEELHOUSE := $(VENV)/wheels
export FORKD_TEST_NPM := $(NPM)
export FORKD_TEST_CLUSTER := $(CLUSTER)/bin
export FORKD_TEST_RELEASE := $(RELEASE)/bin

.PHONY: build demo cluster cluster-programs test test-all lint test-go test-python test-firecracker generate soak fuzz names clean prerequisites packages browser assets

build: prerequisites
	$(GO_BUILD) -o bin/ ./cmd/...

demo: assets $(VENV)/ready
	@.ci/demo "$(VENV)/bin/python"

# The command goes through the environment, so that make and the shell leave its quotes and dollars alone.
unexport CMD
cluster: export FORKD_CLUSTER_COMMAND := $(or $(value CMD),forkd nodes)
cluster: assets cluster-programs
	@PATH="$(CURDIR)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}" build/forkd-cluster sh -c "$$FORKD_CLUSTER_COMMAND"

cluster-programs: prerequisites
	@.ci/cluster-programs "$(CLUSTER)" kubernetes-server=$(KUBERNETES_VERSION) etcd seaweedfs=$(SEAWEEDFS_VERSION)
	$(GO_BUILD) -o build/ ./core/base/testenv/rig/forkd-cluster

# The lab uses one core, so the other passes run beside it.
test: lint assets browser cluster-programs $(VENV)/ready $(NPM)/ready
	$(MAKE) --jobs=2 --output-sync=target --keep-going --no-print-directory --old-file=assets --old-file=browser --old-file=cluster-programs test-firecracker test-go test-python

test-all: export FORKD_TEST_ALL := 1
test-all: export PYTEST_FLAGS := -m ''
test-all: TEMPLATES += node coding-agent base code-interpreter-v1
test-all: $(RELEASE)/bin/forkd test

# A shallow clone lacks the commit. The test of that release then skips.
$(RELEASE)/bin/forkd: | prerequisites
	if git cat-file -e $(RELEASE_COMMIT); then mkdir -p "$(RELEASE)" && git archive $(RELEASE_COMMIT) | tar -x -C "$(RELEASE)" && \
		cd "$(RELEASE)" && $(GO_BUILD) -o bin/ ./cmd/forkd ./cmd/forkd-agent; fi

lint: prerequisites $(GOLANGCI) $(VENV)/ready
	$(GOLANGCI) run
	GOOS=windows GOARCH=amd64 go build -o /dev/null ./cmd/forkd
	GOOS=darwin GOARCH=arm64 go build -o /dev/null ./cmd/forkd
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy core/guest/agent/inside/forkd.py

# The daemon under test is built with the race detector too, except for tests that move much data.
test-go: assets cluster-programs
	go build -race -o build/race/ ./cmd/forkd
	cp bin/forkd-agent bin/forkd-lab build/race/
	go list -deps -test ./... >/dev/null
	FORKD_TEST_BIN="$(CURDIR)/build/race" FORKD_TEST_PLAIN_BIN="$(CURDIR)/bin" \
		.ci/offline go test -race -count=1 -p=1 -timeout=3h ./...

test-python: assets browser cluster-programs $(VENV)/ready $(NPM)/ready
	PATH="$(CURDIR)/bin:$$PATH" .ci/offline $(VENV)/bin/pytest $(PYTEST_FLAGS)

test-firecracker: assets
	.ci/firecracker-tests

prerequisites:
	@.ci/prerequisites "$(PYTHON)"

packages: prerequisites
	@.ci/packages "$(PYTHON)"

browser: packages
	@.ci/browser

# The kernel and the images: the last step that needs the internet. The lab copies
# its data directory at each boot, so the large images of templates are kept in another.
assets: packages build
	bin/forkd setup --download-only --data-dir "$(FORKD_TEST_ASSETS)"
ifneq ($(filter test test-all test-python,$(MAKECMDGOALS)),)
	mkdir -p "$(CACHE)/templates" && cp -alf "$(FORKD_TEST_ASSETS)/." "$(CACHE)/templates"
	bin/forkd setup --download-only --data-dir "$(CACHE)/templates" $(addprefix --template=,$(TEMPLATES))
endif

$(VENV)/ready: | packages
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/pip download --quiet --dest $(FORKD_TEST_WHEELHOUSE) --requirement python/requirements-dev.txt
	$(VENV)/bin/pip install --quiet --no-index --find-links $(FORKD_TEST_WHEELHOUSE) --requirement python/requirements-dev.txt
	touch $@

$(NPM)/ready: | packages
	.ci/npm-packages "$(NPM)" e2b@$(E2B_NPM_VERSION)
	touch $@

$(GOLANGCI): | packages
	GOBIN=$(dir $@) go install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@$(GOLANGCI_VERSION)

# After changing a .proto file or python/forkd/_async. It needs protoc (protobuf-compiler).
generate: $(VENV)/ready
	GOBIN=$(CACHE)/protoc go install google.golang.org/protobuf/cmd/protoc-gen-go@v1.36.12
	GOBIN=$(CACHE)/protoc go install google.golang.org/grpc/cmd/protoc-gen-go-grpc@v1.6.2
	PATH="$(CACHE)/protoc:$$PATH" protoc --go_out=paths=source_relative:. --go-grpc_out=paths=source_relative:. $$(git ls-files '*.proto')
	$(VENV)/bin/python python/generate_sync.py

SOAK ?= 5000
soak: assets
	FORKD_TEST_BIN="$(CURDIR)/bin" FORKD_TEST_ALL=1 FORKD_TEST_SOAK=$(SOAK) .ci/offline go test -v -count=1 -timeout=2h -run='TestSoak|TestEachWriteFails|TestPowerCut' ./cmd/forkd/e2e

FUZZTIME ?= 30s
fuzz:
	set -e; for file in $$(git grep -l '^func Fuzz' '*_test.go'); do \
		go test -run='^$$' -fuzz=. -fuzztime=$(FUZZTIME) -fuzzminimizetime=2s ./$$(dirname $$file); done

# After adding anything that users can rely on.
names: $(VENV)/ready
	FORKD_RECORD_NAMES=1 go test -count=1 -run=TestReleased ./bridge/rest ./cmd/forkd/internal/cli ./core/cluster ./core/config ./core/engine ./core/base/version
	FORKD_RECORD_NAMES=1 $(VENV)/bin/pytest python/tests/unit/test_released_names.py

clean:
	rm -rf bin build dist
