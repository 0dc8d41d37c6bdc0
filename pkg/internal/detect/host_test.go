package detect

import (
	"testing"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/profile"
	"github.com/fusewatch/fusewatch/test/bubble"
)

func TestASecondViewOfKubeletsDirectoryHasNoHostMounts(t *testing.T) {
	const target = "/pods/a/volumes/kubernetes.io~csi/pv/mount"
	host := newHostTable(mounts.Parse([]byte(`1 0 8:1 / / rw - ext4 disk rw
2 1 8:1 /kubelet /mounter/kubelet rw - ext4 disk rw
3 1 0:40 / /kubelet`+target+` rw - fuse a rw
4 2 0:40 / /mounter/kubelet`+target+` rw - fuse a rw
5 1 0:41 / /kubelet/plugins/driver/own rw - fuse b rw
6 2 0:41 / /mounter/kubelet/plugins/driver/own rw - fuse b rw
`)), "/kubelet")
	if len(host) != 1 || len(host[41]) != 1 || host[41][0].Path != "/kubelet/plugins/driver/own" {
		t.Errorf("the host's own mounts are %+v", host)
	}
}

func TestALiveMountInsideAVolumeSaysNothingOfItsStaging(t *testing.T) {
	n := newNode(t)
	staging, a := n.staging(), n.target("a")
	n.mount(fuse(40, staging), fuse(40, a), fuse(41, n.target("b")+"/nested"))
	n.mount(fuse(40, a), fuse(41, n.target("b")+"/nested"))
	n.kill(40)
	n.want("a dead host bare")
}

func TestAPodWaitsForTheVerdictOnAHostMountThatHasJustEnded(t *testing.T) {
	n := newNode(t)
	n.connect(41)
	n.mount(fuse(40, string(n.dir)+"/pods/a/volumes/vendor~driver/direct"))
	host := n.conns[41]
	n.viewed(view{census: census{holders: map[uint64][]sighting{host.id: {{pod: "a", path: "/host"}}}}})
	n.ended(host, fault.Scan, time.Now())
	n.kill(40)
	n.want("a dead host")
	n.viewed(view{sightings: map[uint64][]sighting{host.id: nil}})
	n.want("a dead host fresh")
}

func TestADeadStagingMountGetsTimeToBeUnmountedByItsUnit(t *testing.T) {
	for name, unmounted := range map[string]bool{"its unit unmounts it": true, "it stays": false} {
		t.Run(name, func(t *testing.T) {
			bubble.Test(t, func(t *testing.T) {
				n := newNode(t)
				n.stagings.profiles = func() profile.Table { return profile.Table{volume.Driver: {Restores: profile.RestoresMissing}} }
				staging, a := n.staging(), n.target("a")
				n.stagings.unitUnmounts = func(path string) bool { return path == staging }
				n.mount(fuse(40, staging), fuse(40, a))
				n.kill(40)
				time.Sleep(supervisorTime - time.Millisecond)
				n.want("a dead host")
				if s := n.snapshot(); len(s.Stagings) > 0 {
					t.Errorf("the stagings are %v", s.Stagings)
				}
				if unmounted {
					n.mount(fuse(40, a))
					n.want("a dead host fresh")
					return
				}
				time.Sleep(time.Millisecond)
				n.want("a dead host dead")
			})
		})
	}
}

func TestADeadStagingMountWithNoUnitGetsNoTime(t *testing.T) {
	n := newNode(t)
	n.stagings.profiles = func() profile.Table { return profile.Table{volume.Driver: {Restores: profile.RestoresMissing}} }
	n.mount(fuse(40, n.staging()), fuse(40, n.target("a")))
	n.kill(40)
	n.want("a dead host dead")
}
