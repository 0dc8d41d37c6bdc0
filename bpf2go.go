// Package fusewatch holds the go:generate line for the eBPF program. The agent is in cmd/fusewatch.
package fusewatch

//go:generate go tool bpf2go -cc clang-14 -strip llvm-strip-14 -target amd64,arm64 -go-package trigger -output-dir pkg/internal/trigger -type teardown bpf bpf/teardown.c -- -Wall -Werror
