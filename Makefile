VERSION ?= $(shell sed -n 's/^appVersion: "\(.*\)"/\1/p' deploy/chart/Chart.yaml)
export FUSEWATCH_CACHE ?= $(CURDIR)/.cache
export PATH := $(FUSEWATCH_CACHE)/bin:$(PATH)
# With the same flags everywhere, each package is compiled only twice: plainly, and for the race detector.
export GOFLAGS := $(strip $(GOFLAGS) $(filter-out $(GOFLAGS),-trimpath -buildvcs=false))
export CGO_ENABLED := 0

cache := $(FUSEWATCH_CACHE)
# gRPC's tracing pages would link html/template, which keeps the linker from dropping unused methods: 5 MB in all.
build := go build -tags grpcnotrace -ldflags '-s -w -X github.com/fusewatch/fusewatch/pkg/cli.version=$(VERSION)'
race := CGO_ENABLED=1 GOFLAGS='$(GOFLAGS) -race'
PARALLEL = 8
rig = hack/recap.sh go test -tags rig -count=1 -v -timeout 60m -parallel $(PARALLEL) $(if $(RUN),-run '$(RUN)')
sandbox := $(CURDIR)/hack/sandbox.sh

.PHONY: build generate dist demo test lint check-generated test-unit test-node test-guest test-image test-kind fuzz soak bench rig checked guests images
.PHONY: test-deploy nice-dist tools kind-first kind-second
.NOTPARALLEL:

build:
	$(build) -o bin/fusewatch ./cmd/fusewatch

generate:
	@hack/tools.sh clang helm
	go generate .
	hack/render.sh >deploy/install.yaml
	go run ./pkg/internal/policy/manual >docs/reasons.md

TARGETS = linux-amd64 linux-arm64 darwin-amd64 darwin-arm64
dist:
	rm -rf dist
	for target in $(TARGETS); do GOOS=$${target%-*} GOARCH=$${target#*-} $(build) -o dist/fusewatch-$$target ./cmd/fusewatch || exit; done
	hack/dist.sh $(VERSION)

demo: images
	@go build -o $(cache)/bin/demo ./test/demo
	@$(sandbox) --docker demo

# Tiers that mostly wait have work beside them that only computes. Nothing that mounts may run beside
# the node tier, some of whose tests need to be given the device number that has just been freed.
built := -o rig -o checked -o guests -o images
test:
	@hack/tools.sh lint helm clang
	@hack/beside.sh 'lint check-generated test-unit' tools
	@$(MAKE) --no-print-directory checked guests images
	@hack/beside.sh '$(built) test-node test-guest' '$(built) test-deploy nice-dist'
	@hack/beside.sh '$(built) test-kind' '$(built) -o dist test-image'

tools:
	@hack/tools.sh daemons prometheus guests kind lxcfs

lint:
	@hack/tools.sh lint helm
	go vet -tags rig ./...
	golangci-lint run
	helm lint --quiet --strict deploy/chart

generated := deploy/install.yaml docs/reasons.md pkg/internal/trigger/bpf_*
check-generated:
	@before=$$(sha256sum $(generated)) && $(MAKE) --no-print-directory generate && \
		{ echo "$$before" | sha256sum --check --quiet || { echo 'error: generated files were out of date; commit the new ones'; exit 1; }; }

test-unit:
	$(race) go test -count=1 ./...

test-deploy: rig
	@hack/tools.sh prometheus helm
	$(rig) -exec '$(sandbox) --nice' ./test/deploy

# Fewer than these are busy at once: see test/node/main_test.go.
test-node: PARALLEL = 10
test-node: checked
	@hack/tools.sh prometheus helm
	$(race) $(rig) -exec $(sandbox) -p 1 ./pkg/internal/probe ./pkg/internal/trigger ./pkg/internal/hostmount ./test/fixture ./test/node ./test/soak

# A guest mostly keeps one core busy.
test-guest: PARALLEL = 2
test-guest: guests
	$(rig) -exec $(sandbox) ./test/guest

# Each target compiles client-go once more, so one of the two for macOS has to do.
test-image nice-dist: TARGETS = linux-amd64 linux-arm64 darwin-arm64
test-image: images dist
	$(rig) -exec '$(sandbox) --nice --docker' ./test/image

nice-dist:
	nice -n 19 $(MAKE) --no-print-directory dist TARGETS='$(TARGETS)'

# A cluster keeps less than one core busy, so two share the tests, in halves that take about as long.
kind = $(race) $(rig) -exec '$(sandbox) --docker' ./test/kind
first := ^Test(Volumes|HostMounts|LXCFS|RepairInPlace|Outages|WholeNodes|ATerminatingPod|DriversThatNeed)
test-kind: images
	@hack/tools.sh prometheus lxcfs
	$(if $(RUN),$(kind),hack/beside.sh kind-first kind-second)

kind-first:
	$(kind) -run '$(first)'

kind-second:
	$(kind) -skip '$(first)'

fuzz:
	hack/fuzz.sh $(or $(FUZZTIME),30s)

# These read and signal the nodes' processes, so they need the sandbox's own /proc.
soak bench: export FUSEWATCH_PRIVATE_ENGINE := yes

SEED ?= 1
soak: checked guests images
	FUSEWATCH_BINARY=fusewatch $(rig) -exec $(sandbox) -run Chaos ./test/soak -seed $(SEED) -faults 10000
	go build -o $(cache)/bin/soak ./test/soak/long
	$(sandbox) soak -seed $(SEED) -faults 400 -guest
	$(sandbox) --docker soak -seed $(SEED) -faults 500

bench: guests images
	go build -o $(cache)/bin/bench ./test/bench
	$(sandbox) bench -plot docs/latency.svg verdict guest deletion burst storm reattach crowd status idle
	for part in guard kind kind-repair requests; do $(sandbox) --docker bench $$part || exit; done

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
