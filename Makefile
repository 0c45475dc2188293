# Go and Python are the only prerequisites, and conda for the checks. On Debian and Ubuntu the rest is installed as needed.

PYTHON ?= python3
# Outside the checkout, so that the guest image and the tools are fetched once for all clones.
CACHE ?= $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/forkd-dev

GOLANGCI_VERSION := v2.15.0
GOLANGCI := $(CACHE)/golangci-lint-$(GOLANGCI_VERSION)/golangci-lint
SHELLCHECK_VERSION := 0.11.0
SHELLCHECK := $(CACHE)/shellcheck-$(SHELLCHECK_VERSION)
BIOME_VERSION := 2.6.12
TYPESCRIPT_VERSION := 7.1.2
JS_TOOLS := $(CACHE)/js-$(BIOME_VERSION)-$(TYPESCRIPT_VERSION)
VENV := $(CACHE)/venv-$(firstword $(shell cksum python/requirements-dev.txt))
HARNESSES := $(CACHE)/harnesses-$(firstword $(shell cksum python/requirements-harnesses.txt))
E2B_NPM_VERSION := 2.52.0
NPM := $(CACHE)/npm-$(E2B_NPM_VERSION)
KUBERNETES_VERSION := 1.34.3
SEAWEEDFS_VERSION := 4.18
CLUSTER := $(CACHE)/cluster-$(KUBERNETES_VERSION)-$(SEAWEEDFS_VERSION)
KUBELET := $(CACHE)/kubelet-$(KUBERNETES_VERSION)
# The last release, whose data directories must open.
RELEASE_COMMIT := 023d792
RELEASE := $(CACHE)/release-$(RELEASE_COMMIT)
GO_BUILD := CGO_ENABLED=0 go build -trimpath -ldflags='-s -w'

# The shipped templates that tests use. Their packages are fetched beforehand, since tests run offline.
TEMPLATES := python-data docker

export FORKD_TEST_ASSETS := $(CACHE)/data
export FORKD_TEST_WHEELHOUSE := $(VENV)/wheels
export FORKD_TEST_NPM := $(NPM)
export FORKD_TEST_CLUSTER := $(CLUSTER)/bin
export FORKD_TEST_KUBELET := $(KUBELET)/bin
export FORKD_TEST_RELEASE := $(RELEASE)/bin

.PHONY: build demo cluster cluster-programs lint linters check test test-all test-go test-python test-firecracker test-programs generate docs soak fuzz names clean prerequisites packages browser assets pod-image

build: prerequisites
	$(GO_BUILD) -o bin/ ./cmd/...

demo: build
	@.ci/packages "$(PYTHON)" demo
	bin/forkd setup --download-only --data-dir "$(FORKD_TEST_ASSETS)"
	@$(PYTHON) -m venv "$(CACHE)/demo" && FORKD_CLIENT_ONLY=1 "$(CACHE)/demo/bin/pip" install --quiet .
	@.ci/demo "$(CACHE)/demo/bin/python"

# The command goes through the environment, so that make and the shell leave its quotes and dollars alone.
unexport CMD
cluster: export FORKD_CLUSTER_COMMAND := $(or $(value CMD),forkd nodes)
cluster: assets cluster-programs
	@PATH="$(CURDIR)/bin:$$PATH" PYTHONPATH="$(CURDIR)/python$${PYTHONPATH:+:$$PYTHONPATH}" build/forkd-cluster sh -c "$$FORKD_CLUSTER_COMMAND"

cluster-programs: prerequisites $(CLUSTER)/ready
	$(GO_BUILD) -o build/ ./core/base/testenv/rig/forkd-cluster

# SC3067 forbids test -O, which dash, bash and BusyBox all have.
lint: linters
	$(GOLANGCI) run
	GOOS=windows GOARCH=amd64 go build -o /dev/null ./cmd/forkd
	GOOS=darwin GOARCH=arm64 go build -o /dev/null ./cmd/forkd
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/mypy core/guest/agent/inside/forkd.py
	$(HARNESSES)/bin/mypy --python-version=3.12 --cache-dir=$(HARNESSES)/mypy-cache $(wildcard python/forkd/integrations/*.py python/examples/harnesses/*.py python/benchmarks/*.py)
	cd bridge/web && $(JS_TOOLS)/node_modules/.bin/biome lint --error-on-warnings
	$(JS_TOOLS)/node_modules/.bin/tsc --project bridge/web
	$(SHELLCHECK)/bin/shellcheck --shell=sh --exclude=SC3067 .ci/* $$(find bridge cmd core plugins python -name '*.sh')

linters: prerequisites $(GOLANGCI) $(VENV)/ready $(HARNESSES)/ready $(JS_TOOLS)/ready $(SHELLCHECK)/ready

# RUN narrows the Go tests, as go test's -run does.
RUN ?= .
export SHARDS ?= 3
E2E = $(addprefix e2e-,$(shell seq $(SHARDS)))

# Each target is a list of passes. Two run at a time, so the longest come first.
check: PASSES = go-unit lint python-unit
test: PASSES = firecracker python agents $(E2E) go lint
test-all: PASSES = firecracker python agents qemu10 $(E2E) go lint
test-go: PASSES = $(E2E) go
test-python: PASSES = python agents
test-firecracker: PASSES = firecracker

check: build linters
test test-all: linters
test test-all test-go: assets cluster-programs test-programs $(VENV)/ready
test test-all test-python: assets cluster-programs browser $(VENV)/ready $(HARNESSES)/ready $(NPM)/ready
test-firecracker: assets
test-all: $(RELEASE)/bin/forkd build/race $(CACHE)/templates/stack.tar $(CACHE)/templates/host.tar $(CACHE)/bare/assets pod-image

# A test that lacks what make installs then fails, where it would skip.
test test-all test-go test-python test-firecracker: export FORKD_TEST_STRICT := 1
test-all: export FORKD_TEST_ALL := 1
test-all: export PYTEST_FLAGS := -m ''
test-all: export SHARDS := 6
test-all: TEMPLATES += node coding-agent base code-interpreter-v1

check test test-all test-go test-python test-firecracker:
	@rm -rf build/logs
	@$(MAKE) --jobs=2 --no-print-directory $(addprefix pass-,$(PASSES))
	@.ci/summary $(PASSES)

# Each test program has a network namespace of its own, so that they can run side by side.
GO_TEST = go test -v -count=1 -run='$(RUN)' -exec='"$(CURDIR)/.ci/offline"'
PYTEST = env PATH="$(CURDIR)/bin:$$PATH" .ci/offline $(VENV)/bin/pytest --verbose --durations=0
ASYNC_TESTS = -p asyncio --asyncio-mode=auto -o asyncio_default_fixture_loop_scope=function

pass-lint:
	@.ci/pass lint $(MAKE) --no-print-directory lint

pass-go-unit:
	@FORKD_TEST_BIN= CGO_ENABLED=0 .ci/pass go-unit $(GO_TEST) -trimpath ./...

pass-python-unit:
	@.ci/pass python-unit $(PYTEST) python/tests/unit

pass-go:
	@FORKD_TEST_BIN="$(CURDIR)/bin" CGO_ENABLED=1 .ci/pass go $(GO_TEST) -race -timeout=30m $$(go list ./... | grep -v /cmd/forkd/e2e$$)

pass-python:
	@CI=1 .ci/pass python $(PYTEST) $(PYTEST_FLAGS)

pass-agents:
	@CI=1 .ci/pass agents env PATH="$(CURDIR)/bin:$$PATH" .ci/offline $(HARNESSES)/bin/pytest --verbose --durations=0 $(ASYNC_TESTS) python/tests/agents $(PYTEST_FLAGS)

pass-firecracker:
	@.ci/pass firecracker .ci/firecracker-tests -test.run='$(RUN)'

pass-qemu10:
	@.ci/pass qemu10 .ci/qemu10-tests

# The race detector slows a daemon too much for all shards, so only the first of test-all has it.
pass-e2e-%:
	@FORKD_TEST_BIN="$(CURDIR)/$(if $(and $(FORKD_TEST_ALL),$(filter 1,$*)),build/race,bin)" FORKD_TEST_PLAIN_BIN="$(CURDIR)/bin" \
		.ci/pass e2e-$* .ci/e2e-shard $* $(SHARDS) '$(RUN)'

test-programs: prerequisites
	CGO_ENABLED=0 go test -c -trimpath -o build/ ./cmd/forkd/e2e

build/race: build
	CGO_ENABLED=1 go build -race -o build/race/ ./cmd/forkd
	cp bin/forkd-agent bin/forkd-lab build/race/

$(RELEASE)/bin/forkd: | prerequisites
	@git cat-file -e $(RELEASE_COMMIT) || { echo "The clone lacks the last release. Run: git fetch --unshallow" >&2; exit 1; }
	mkdir -p "$(RELEASE)" && git archive $(RELEASE_COMMIT) | tar -x -C "$(RELEASE)"
	cd "$(RELEASE)" && $(GO_BUILD) -o bin/ ./cmd/forkd ./cmd/forkd-agent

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
	cp --remove-destination /bin/busybox "$(FORKD_TEST_ASSETS)"
ifneq ($(filter test test-all test-python soak,$(MAKECMDGOALS)),)
	mkdir -p "$(CACHE)/templates" && cp -alf "$(FORKD_TEST_ASSETS)/." "$(CACHE)/templates"
	bin/forkd setup --download-only --data-dir "$(CACHE)/templates" $(addprefix --template=,$(TEMPLATES))
endif

$(CACHE)/templates/%.tar: .ci/%-image | packages
	mkdir -p "$(@D)" && .ci/$*-image "$@"

$(CACHE)/bare/assets: $(wildcard core/image/*) | build packages
	.ci/bare-setup "$(@D)"

pod-image: packages $(KUBELET)/ready
	.ci/pod-image "$(KUBELET)" "$(CACHE)/pod"

$(VENV)/ready: | packages
	$(PYTHON) -m venv --clear $(VENV)
	$(VENV)/bin/pip download --quiet --dest $(FORKD_TEST_WHEELHOUSE) --requirement python/requirements-dev.txt
	$(VENV)/bin/pip install --quiet --no-index --find-links $(FORKD_TEST_WHEELHOUSE) --requirement python/requirements-dev.txt
	touch $@

$(HARNESSES)/ready:
	.ci/conda-packages "$(HARNESSES)" python=3.12 uv
	$(HARNESSES)/bin/uv pip install --quiet --python $(HARNESSES)/bin/python --requirement python/requirements-harnesses.txt
	touch $@

$(NPM)/ready: | packages
	.ci/npm-packages "$(NPM)" e2b@$(E2B_NPM_VERSION)
	touch $@

$(JS_TOOLS)/ready: | packages
	.ci/npm-packages "$(JS_TOOLS)" @biomejs/biome@$(BIOME_VERSION) typescript@$(TYPESCRIPT_VERSION)
	touch $@

$(SHELLCHECK)/ready:
	.ci/conda-packages "$(SHELLCHECK)" shellcheck=$(SHELLCHECK_VERSION)
	touch $@

$(CLUSTER)/ready:
	.ci/conda-packages "$(CLUSTER)" kubernetes-server=$(KUBERNETES_VERSION) etcd seaweedfs=$(SEAWEEDFS_VERSION)
	touch $@

$(KUBELET)/ready:
	.ci/conda-packages "$(KUBELET)" kubernetes-node=$(KUBERNETES_VERSION) kubernetes-client=$(KUBERNETES_VERSION) runc buildah netavark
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

# After changing a verb, a setting or a route.
docs:
	FORKD_GENERATE_DOCS=1 go test -count=1 -run=TestTheReferenceIsCurrent ./bridge/rest ./cmd/forkd/internal/cli ./core/config

# After adding anything that users can rely on.
names: $(VENV)/ready
	FORKD_RECORD_NAMES=1 go test -count=1 -run=TestReleased ./bridge/rest ./cmd/forkd/internal/cli ./core/cluster ./core/config ./core/engine ./core/base/version
	FORKD_RECORD_NAMES=1 $(VENV)/bin/pytest python/tests/unit/test_released_names.py

clean:
	rm -rf bin build dist
