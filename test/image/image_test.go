//go:build rig

// Package image tests what "make dist" has written, and the Dockerfile against it.
package image

import (
	"debug/elf"
	"debug/macho"
	"path/filepath"
	"reflect"
	"strings"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/layout"

	"github.com/fusewatch/fusewatch/test/rig"
)

func only(t *testing.T, pattern string) string {
	t.Helper()
	found, _ := filepath.Glob(rig.Source("dist/" + pattern))
	if len(found) != 1 {
		t.Fatalf("dist/%s matches %v", pattern, found)
	}
	return found[0]
}

func must[V any](v V, err error) V {
	if err != nil {
		panic(err)
	}
	return v
}

// released returns the configuration of the archive's image for an architecture, and a folder with its files.
func released(t *testing.T, arch string) (v1.Config, string) {
	t.Helper()
	dir, files := rig.TempDir(t), rig.TempDir(t)
	rig.Run(t, "tar", "-xf", only(t, "*.oci.tar"), "-C", dir)
	top := must(layout.ImageIndexFromPath(dir))
	index := must(top.ImageIndex(must(top.IndexManifest()).Manifests[0].Digest))
	for _, entry := range must(index.IndexManifest()).Manifests {
		if image := must(index.Image(entry.Digest)); entry.Platform.Architecture == arch {
			rig.Run(t, "tar", "-xf", dir+"/blobs/sha256/"+must(image.Manifest()).Layers[0].Digest.Hex, "-C", files)
			return must(image.ConfigFile()).Config, files
		}
	}
	t.Fatalf("there is no image for %s", arch)
	return v1.Config{}, ""
}

func TestTheReleaseFiles(t *testing.T) {
	rig.Run(t, "sh", "-c", `cd "$1" && sha256sum --check SHA256SUMS`, "sh", rig.Source("dist"))
	for arch, machine := range map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64} {
		config, files := released(t, arch)
		rig.Run(t, "cmp", files+config.Entrypoint[0], only(t, "*-linux-"+arch))
		binary := must(elf.Open(files + config.Entrypoint[0]))
		if binary.Machine != machine || binary.Section(".interp") != nil {
			t.Errorf("the %s binary is for %v, or not static", arch, binary.Machine)
		}
		rig.Check(t, binary.Close())
	}
	forMacOS := must(macho.Open(only(t, "*-darwin-arm64")))
	if rig.Check(t, forMacOS.Close()); forMacOS.Cpu != macho.CpuArm64 {
		t.Errorf("the binary for macOS is for %v", forMacOS.Cpu)
	}
	if manifests := rig.Run(t, "helm", "template", "fusewatch", only(t, "*.tgz")); !strings.Contains(manifests, "kind: DaemonSet") {
		t.Errorf("the packaged chart gave:\n%s", manifests)
	}
}

// The build starts from an empty cache in another folder, so it also shows that the binary is reproducible.
func TestTheDockerfileBuildsTheSameImage(t *testing.T) {
	// The builder stands in for golang: the toolchain, a shell, and the modules that the agent needs.
	const builder = `cd "$1"; modules=$(go env GOMODCACHE); mkdir -p "$2/bin" "$2/tmp"; cp /bin/busybox "$2/bin/sh"
	{
		go env GOROOT
		go list -deps -f '{{with .Module}}{{if not .Main}}{{.Dir}}{{end}}{{end}}' ./cmd/fusewatch | sort -u
		find "$modules/cache/download" -name '*.mod' -o -name '*.ziphash'
	} | tar -ch -T - --exclude=testdata -C "$2" bin tmp 2>/dev/null |
	docker import -c "ENV PATH=$(go env GOROOT)/bin:/bin GOMODCACHE=$modules GOPROXY=off HOME=/tmp" - fusewatch-builder:test`
	rig.Run(t, "bash", "-ec", builder, "bash", rig.Source("."), rig.TempDir(t))
	version := strings.TrimSuffix(strings.TrimPrefix(filepath.Base(only(t, "*.tgz")), "fusewatch-"), ".tgz")
	const name = "fusewatch-dockerfile:test"
	rig.Run(t, "docker", "build", "--network=none", "--build-arg", "BUILDER=fusewatch-builder:test", "--build-arg", "VERSION="+version, "-t", name, rig.Source("."))
	t.Cleanup(func() { rig.Run(t, "docker", "rmi", "--force", name, "fusewatch-builder:test") })

	want, files := released(t, rig.Run(t, "go", "env", "GOARCH"))
	got := *rig.Decode[v1.Config](t, []byte(rig.Run(t, "docker", "inspect", "--format", "{{json .Config}}", name)))
	if got.Image, got.ArgsEscaped, got.WorkingDir = "", false, strings.TrimPrefix(got.WorkingDir, "/"); !reflect.DeepEqual(got, want) {
		t.Errorf("the Dockerfile's image has %+v, the released one %+v", got, want)
	}
	built := rig.TempDir(t)
	rig.Run(t, "bash", "-ec", `cd "$1"; mkdir saved root; docker save "$2" | tar -x -C saved
		for layer in $(grep -oP '"Layers":\[\K[^]]*' saved/manifest.json | tr '",' '  '); do tar -xf "saved/$layer" -C root; done`, "bash", built, name)
	rig.Run(t, "diff", "-r", built+"/root", files)
	if out := rig.Run(t, "docker", "run", "--rm", "--network=none", name, "--version"); out != "fusewatch version "+version {
		t.Errorf("the image printed %q", out)
	}
}
