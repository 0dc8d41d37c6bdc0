//go:build rig

package hostmount

import (
	"context"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

func TestARemountThatEndsEarlyCoversATargetThatAKilledOneHasLeftBare(t *testing.T) {
	const pod, name = "pod", "volume"
	dir := kubelet.Dir(t.TempDir())
	path := dir.TargetPath(pod, name)
	check(t, os.MkdirAll(path, 0o755))
	t.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) })
	killed := newUndersides()
	defer killed.close()
	check(t, killed.seal(path))

	g, err := newGuard(dir, fault.Volume{Driver: "driver", Handle: name})
	check(t, err)
	check(t, g.takeTarget(t.Context(), pod, name))
	g.finish()

	if err := os.WriteFile(path+"/file", nil, 0o644); !errors.Is(err, unix.ENOTCONN) {
		t.Errorf("a write gave %v, want a plug to stop it", err)
	}
	if _, sealed := killed.sealed(path); sealed {
		t.Error("the seal is still on")
	}
}

func TestARemountThatNeverGetsItsTurnLeavesAnothersSeal(t *testing.T) {
	dir, volume := kubelet.Dir(t.TempDir()), fault.Volume{Driver: "driver", Handle: "volume"}
	path := dir.StagingPath(volume)
	check(t, os.MkdirAll(path, 0o755))
	t.Cleanup(func() { _ = unix.Unmount(path, unix.MNT_DETACH) })
	check(t, plug(path, newDeadPlug))
	first, err := newGuard(dir, volume)
	check(t, err)
	defer first.finish()
	check(t, first.takeStaging(t.Context()))
	check(t, first.below.seal(path))

	second, err := newGuard(dir, volume)
	check(t, err)
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	if err := second.takeStaging(ended); !errors.Is(err, fault.ErrTryAgain) {
		t.Errorf("the second remount got %v, want to be told to try again", err)
	}
	second.finish()

	if _, sealed := first.below.sealed(path); !sealed {
		t.Error("the first remount's seal has gone")
	}
}
