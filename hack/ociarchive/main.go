// Command ociarchive packs folders as a one-layer OCI image archive, with no
// container engine. The same files always give the same bytes.
//
//	ociarchive -name NAME:TAG -out FILE -entrypoint PATH [-cmd ARG] ARCH=DIR...
package main

import (
	"archive/tar"
	"bytes"
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"
)

func main() {
	name := flag.String("name", "", "the image's full name, with its tag")
	out := flag.String("out", "", "the archive to write")
	entrypoint := flag.String("entrypoint", "", "the image's entrypoint")
	cmd := flag.String("cmd", "", "the entrypoint's default arguments")
	flag.Parse()
	config := v1.Config{
		Entrypoint: []string{*entrypoint},
		Cmd:        strings.Fields(*cmd),
		Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"},
	}
	if err := write(*name, *out, config, flag.Args()); err != nil {
		fmt.Fprintln(os.Stderr, "ociarchive:", err)
		os.Exit(1)
	}
}

func write(name, out string, config v1.Config, roots []string) error {
	var index v1.ImageIndex = empty.Index
	for _, root := range roots {
		arch, dir, ok := strings.Cut(root, "=")
		if !ok {
			return fmt.Errorf("%q is not ARCH=DIR", root)
		}
		image, err := build(arch, dir, config)
		if err != nil {
			return err
		}
		platform := &v1.Platform{OS: "linux", Architecture: arch}
		index = mutate.AppendManifests(index, mutate.IndexAddendum{Add: image, Descriptor: v1.Descriptor{Platform: platform}})
	}
	dir, err := os.MkdirTemp("", "oci")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	store, err := layout.Write(dir, empty.Index)
	if err != nil {
		return err
	}
	err = store.AppendIndex(index, layout.WithAnnotations(map[string]string{
		"io.containerd.image.name":          name,
		"org.opencontainers.image.ref.name": name[strings.LastIndex(name, ":")+1:],
	}))
	if err != nil {
		return err
	}
	file, err := os.Create(out)
	if err != nil {
		return err
	}
	return errors.Join(pack(file, dir), file.Close())
}

func build(arch, dir string, config v1.Config) (v1.Image, error) {
	var layer bytes.Buffer
	if err := pack(&layer, dir); err != nil {
		return nil, err
	}
	image := mutate.ConfigMediaType(mutate.MediaType(empty.Image, types.OCIManifestSchema1), types.OCIConfigJSON)
	image, err := mutate.ConfigFile(image, &v1.ConfigFile{OS: "linux", Architecture: arch, Config: config, RootFS: v1.RootFS{Type: "layers"}})
	if err != nil {
		return nil, err
	}
	return mutate.AppendLayers(image, static.NewLayer(layer.Bytes(), types.OCIUncompressedLayer))
}

// pack writes dir as a tar file in which owners, times and modes are constant.
func pack(w io.Writer, dir string) error {
	archive := tar.NewWriter(w)
	err := fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		header := &tar.Header{Name: name, Mode: 0o755}
		var content []byte
		switch entry.Type() {
		case fs.ModeDir:
			header.Typeflag = tar.TypeDir
		case fs.ModeSymlink:
			header.Typeflag = tar.TypeSymlink
			header.Linkname, err = os.Readlink(filepath.Join(dir, name))
		default:
			content, err = os.ReadFile(filepath.Join(dir, name))
			header.Size = int64(len(content))
		}
		if err != nil {
			return err
		}
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, err = archive.Write(content)
		return err
	})
	return errors.Join(err, archive.Close())
}
