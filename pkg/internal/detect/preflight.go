package detect

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"

	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// ErrNoKubelet means that a directory is not kubelet's.
var ErrNoKubelet = errors.New("is not kubelet's directory")

// Preflight resolves the kubelet directory, and refuses a set-up in which the detector would be blind.
func Preflight(path string) (kubelet.Dir, error) {
	if err := probe.Permitted(); err != nil {
		return "", err
	}
	wrong := func(err error) error {
		return fmt.Errorf("%q %w: set --kubelet-dir to kubelet's --root-dir, and mount it at that same path (%w)", path, ErrNoKubelet, err)
	}
	dir, err := filepath.Abs(path)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return "", wrong(err)
	}
	// A directory that an earlier installation left behind lacks this very pod.
	pods := filepath.Join(dir, "pods")
	if _, err := os.Stat(filepath.Join(pods, os.Getenv("POD_UID"))); err != nil {
		return "", wrong(err)
	}
	table, err := mounts.Read(mounts.Self)
	if err != nil {
		return "", err
	}
	// A process that was started from kubelet's own mount namespace needs no propagation.
	confined := kubelet.InPod() || !kubelet.SharesMounts(strconv.Itoa(os.Getppid()))
	if m, _ := table.Containing(pods); confined && !m.Propagates {
		return "", fmt.Errorf("new mounts under %q would never appear here: mount it with mountPropagation: HostToContainer", dir)
	}
	return kubelet.Dir(dir), nil
}
