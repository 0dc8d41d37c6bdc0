version: "2"
run:
  build-tags: [rig]
formatters:
  enable: [gofmt]
linters:
  default: standard
  enable: [bodyclose, depguard, errorlint, misspell, nilerr, nolintlint, unconvert, unparam]
  exclusions:
    presets: [std-error-handling]
  settings:
    # The walls between the packages; docs/architecture.md gives the reasons.
    depguard:
      rules:
        fault:
          files: ["**/pkg/internal/{fault,profile,wake}/*.go"]
          allow: [$gostd]
        kernel-wing:
          files:
            - "**/pkg/internal/{mounts,kubelet,drivers,trigger,probe,detect,hostmount,bare,guard,journal}/*.go"
          allow:
            - $gostd
            - github.com/cilium/ebpf
            - github.com/container-storage-interface/spec
            - github.com/moby/sys/mountinfo
            - golang.org/x/sys/unix
            - google.golang.org/grpc
            - google.golang.org/protobuf
            - github.com/fusewatch/fusewatch/pkg/internal/bare
            - github.com/fusewatch/fusewatch/pkg/internal/drivers
            - github.com/fusewatch/fusewatch/pkg/internal/fault
            - github.com/fusewatch/fusewatch/pkg/internal/kubelet
            - github.com/fusewatch/fusewatch/pkg/internal/mounts
            - github.com/fusewatch/fusewatch/pkg/internal/probe
            - github.com/fusewatch/fusewatch/pkg/internal/profile
            - github.com/fusewatch/fusewatch/pkg/internal/trigger
            - github.com/fusewatch/fusewatch/pkg/internal/wake
            - github.com/fusewatch/fusewatch/test/bubble
        cluster-wing:
          files:
            - "**/pkg/internal/{pods,policy,hold,heal,incident,report,advice,status,whatif,drill,uninstall,quobyte}/*.go"
          deny:
            - {pkg: os, desc: the cluster wing never touches a mount}
            - {pkg: syscall, desc: the cluster wing never touches a mount}
            - {pkg: golang.org/x/sys, desc: the cluster wing never touches a mount}
        wings-meet-in-fault:
          files:
            - "**/pkg/internal/{config,pods,policy,hold,heal,incident,report,advice,status,whatif,drill,uninstall,quobyte}/*.go"
          deny:
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/bare, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/guard, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/detect, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/drivers, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/hostmount, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/kubelet, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/mounts, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/probe, desc: use fault}
            - {pkg: github.com/fusewatch/fusewatch/pkg/internal/trigger, desc: use fault}
        policy-does-no-io:
          list-mode: strict
          files: ["**/pkg/internal/policy/*.go", "!$test"]
          allow:
            - cmp
            - fmt
            - maps
            - path
            - slices
            - strings
            - time
            - github.com/fusewatch/fusewatch/pkg/internal/wake
            - k8s.io/apimachinery/pkg/labels
            - k8s.io/apimachinery/pkg/runtime/schema
            - github.com/fusewatch/fusewatch/pkg/internal/config
            - github.com/fusewatch/fusewatch/pkg/internal/fault
            - github.com/fusewatch/fusewatch/pkg/internal/profile
        the-agent-stays-small:
          files: ["**/pkg/**/*.go", "**/cmd/**/*.go", "!$test"]
          deny:
            - {pkg: github.com/fusewatch/fusewatch/test, desc: test only}
            - {pkg: github.com/google/go-containerregistry, desc: test only}
            - {pkg: github.com/hanwen, desc: test only}
            - {pkg: go.uber.org/goleak, desc: test only}
            - {pkg: sigs.k8s.io/kind, desc: test only}
            - {pkg: k8s.io/client-go/kubernetes, desc: it links every API group; use pods.NewClient}
        the-checker-is-independent:
          files: ["**/test/{rig,soak}/*.go"]
          deny:
            - {pkg: github.com/fusewatch/fusewatch/pkg, desc: it must share no code with the agent}
