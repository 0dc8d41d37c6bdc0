VERSION ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' deploy/chart/Chart.yaml)
export FUSEWATCH_CACHE ?= $(CURDIR)/.cache
export PATH := $(FUSEWATCH_CACHE)/bin:$(PATH)
# With the same flags everywhere, each package is compiled only twice: plainly, and for the race detector.
export GOFLAGS += -trimpath -buildvcs=false
export CGO_ENABLED := 0

cache := $(FUSEWATCH_CACHE)
# gRPC's tracing pages would link html/template, which keeps the linker from dropping unused methods: 5 MB in all.
build := go build -tags grpcnotrace -ldflags '-s -w -X github.com/fusewatch/fusewatch/pkg/cli.version=$(VERSION)'
race := CGO_ENABLED=1 GOFLAGS='$(GOFLAGS) -race'
PARALLEL = 8
rig = hack/recap.sh go test -tags rig -count=1 -v -timeout 60m -parallel $(PARALLEL) $(if $(RUN),-run '$(RUN)')
sandbox := $(CURDIR)/hack/sandbox.sh

.PHONY: build generate dist demo test lint check-generated test-unit test-node test-guest test-image test-kind fuzz soak bench rig checked guests images
.NOTPARALLEL:

build:
	$(build) -o bin/fusewatch ./cmd/fusewatch

generate:
	@hack/tools.sh clang helm
	go generate .
	hack/render.sh >deploy/install.yaml

TARGETS = linux-amd64 linux-arm64 darwin-amd64 darwin-arm64
dist:
	rm -rf dist
	for target in $(TARGETS); do GOOS=$${target%-*} GOARCH=$${target#*-} $(build) -o dist/fusewatch-$$target ./cmd/fusewatch || exit; done
	hack/dist.sh $(VERSION)

demo: images
	@go build -o $(cache)/bin/demo ./test/demo
	@$(sandbox) --docker demo

test: lint check-generated test-unit test-node test-guest test-image test-kind

lint:
	@hack/tools.sh lint helm
	go vet -tags rig ./...
	golangci-lint run
	helm lint --quiet --strict deploy/chart

generated := deploy/install.yaml pkg/internal/trigger/bpf_*
check-generated:
	@before=$$(sha256sum $(generated)) && $(MAKE) --no-print-directory generate && \
		{ echo "$$before" | sha256sum --check --quiet || { echo 'error: generated files were out of date; commit the new ones'; exit 1; }; }

# Under the race detector the healer's simulated world has one processor (see test/bubble), so it also runs without.
test-unit:
	$(race) go test -count=1 -timeout 30m ./...
	go test -count=1 ./pkg/internal/heal

# Node tests hold the agent to real times, such as 2 s to take its taint off, and share one API server.
# With too many at once on two cores, they time the wait for a processor instead.
test-node: PARALLEL = 6
test-node: checked
	@hack/tools.sh prometheus helm
	$(race) $(rig) -exec $(sandbox) -p 1 ./pkg/internal/probe ./pkg/internal/trigger ./pkg/internal/hostmount ./test/fixture ./test/node ./test/deploy ./test/soak

# A guest mostly keeps one core busy.
test-guest: PARALLEL = 2
test-guest: guests
	$(rig) -exec $(sandbox) ./test/guest

# Each target compiles client-go once more, so one of the two for macOS has to do.
test-image: TARGETS = linux-amd64 linux-arm64 darwin-arm64
test-image: images dist
	$(rig) -exec '$(sandbox) --docker' ./test/image

test-kind: images
	@hack/tools.sh prometheus lxcfs
	$(race) $(rig) -exec '$(sandbox) --docker' ./test/kind

fuzz:
	hack/fuzz.sh $(or $(FUZZTIME),30s)

SEED ?= 1
soak: checked guests images
	FUSEWATCH_BINARY=fusewatch $(rig) -exec $(sandbox) -run Chaos ./test/soak -seed $(SEED) -faults 10000
	go build -o $(cache)/bin/soak ./test/soak/long
	$(sandbox) soak -seed $(SEED) -faults 400 -guest
	$(sandbox) --docker soak -seed $(SEED) -faults 200

bench: guests images
	go build -o $(cache)/bin/bench ./test/bench
	$(sandbox) bench -plot docs/latency.svg verdict guest deletion burst reattach crowd status idle
	for part in kind kind-repair requests; do $(sandbox) --docker bench $$part || exit; done

rig:
	@echo '==> building fusewatch and the test fixture'
	@$(build) -o bin/fusewatch ./cmd/fusewatch
	@install -D bin/fusewatch $(cache)/bin/fusewatch
	@go build -ldflags -s -o $(cache)/bin/fixture ./test/fixture
	@hack/tools.sh kubernetes

checked: rig
	@hack/tools.sh daemons
	@$(race) go build -o $(cache)/bin/fusewatch-checked ./test/checked

guests: rig
	@hack/tools.sh guests
	@echo '==> building the programs that run in the guests'
	@for arch in amd64 arm64; do GOARCH=$$arch $(build) -o $(cache)/guest-$$arch/ ./cmd/fusewatch ./test/fixture ./test/guest/inside || exit; done

images: rig
	@hack/tools.sh kind helm
	@hack/image.sh agent $(cache)/fusewatch.tar $(VERSION) $$(go env GOARCH)=bin/fusewatch
	@hack/image.sh fixture $(cache)/fixture.tar
