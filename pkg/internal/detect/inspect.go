package detect

import (
	"context"
	"slices"
	"sync"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/mounts"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// These answer a person's questions about connections that are up. They read for themselves, and so take their time.

// Inspect returns the snapshot with what is otherwise read only after a death: the running containers, and the drivers' states.
// keepers names each pod's process that has a file on a connection now, and has not merely opened that for a moment.
func (d *Detector) Inspect(ctx context.Context) (_ *fault.Snapshot, keepers func(fault.Device, []fault.PodUID) map[fault.PodUID]string) {
	snapshot, processes := *d.Snapshot(), d.opts.KubeletDir.ProcessesByPod()
	snapshot.Containers.Running, snapshot.Drivers = map[fault.PodUID][]string{}, map[string]fault.Driver{}
	for pod, all := range processes {
		for _, process := range all {
			snapshot.Containers.Running[pod] = append(snapshot.Containers.Running[pod], process.Cgroups)
		}
	}
	for name := range d.Snapshot().Drivers {
		snapshot.Drivers[name] = d.tracker.Status(name)
	}
	return &snapshot, func(device fault.Device, pods []fault.PodUID) map[fault.PodUID]string {
		found := map[fault.PodUID]string{}
		for _, pod := range pods {
			found[pod] = d.helper.Keeper(ctx, device, processes[pod])
		}
		pause := sync.OnceFunc(func() { wake.Sleep(ctx, keeperPause) })
		for pod, keeper := range found {
			if keeper != "" {
				pause()
				found[pod] = d.helper.Keeper(ctx, device, processes[pod])
			}
		}
		return found
	}
}

// UsersOf reads every mount table anew. It leaves out a pod that sees the connection only through a folder far above, as a driver and a monitoring agent do.
func (d *Detector) UsersOf(device fault.Device) (users fault.Users, err error) {
	dir, inContainers := d.opts.KubeletDir, []sighting{}
	dir.Views(func(container kubelet.View) {
		for m := range container.Table.Visible(func(fuse bool, path string) bool { return fuse && !container.Starting && !dir.Contains(path) }) {
			if m.Device == device {
				inContainers = append(inContainers, sighting{pod: container.Pod, hides: m.On, inVolume: liesInVolume(m, container.Table)})
			}
		}
	})
	// The host's table comes last, so that it has a pod that kubelet has published meanwhile.
	host, err := mounts.Read(mounts.Host())
	if err != nil {
		return users, err
	}
	var hidden []mounts.Folder
	for m := range host.Visible(func(fuse bool, _ string) bool { return fuse }) {
		if m.Device == device {
			hidden = append(hidden, m.On)
		}
	}
	for _, seen := range inContainers {
		if cameAlong := slices.Contains(hidden, seen.hides); !cameAlong || seen.inVolume {
			users.Pods = append(users.Pods, seen.pod)
		}
	}
	if site := newLayout(host, dir, false, &layout{}).sites[device]; site != nil {
		users.Volumes = site.staged
		for _, use := range site.uses {
			users.Pods, users.Volumes = append(users.Pods, use.Pod), append(users.Volumes, use.Volume)
		}
	}
	return users, nil
}
