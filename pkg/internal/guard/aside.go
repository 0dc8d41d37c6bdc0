package guard

import (
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
)

func (p *pass) setTargetAside(t *target) bool {
	if !p.setAside(t.Path, t.Pod) {
		return false
	}
	t.sealed = time.Time{} // the directory is a new one
	return true
}

func (p *pass) setAside(path string, pod fault.PodUID) bool {
	to, err := p.disk.SetAside(path)
	if to != "" {
		p.Tell(fault.MountChange{Action: fault.SetAside, Path: path, To: to}, pod)
	}
	return p.worked(path, err)
}

// rescueStagings sets a bare staging directory aside if it has files, which its driver might delete,
// or if a container has been quicker than the guard and could write some.
func (p *pass) rescueStagings(stagings []fault.VolumeID, plugged []*target) {
	p.processes = nil
	for _, volume := range stagings {
		path := p.Dir.StagingPathOf(volume)
		if _, mounted := p.table.Top(path); mounted || !p.evidence.of(volume).Staged || !p.orders.Guards("", volume) {
			continue
		}
		directory, _ := p.disk.Inspect(path)
		holder := slices.IndexFunc(plugged, func(t *target) bool {
			return t.volume == volume && t.wasBind && p.useOf(path, directory, t).any()
		})
		if !directory.HasFiles && holder < 0 || p.excludedPodHas(volume) {
			continue
		}
		var pod fault.PodUID
		if holder >= 0 {
			pod = plugged[holder].Pod
		}
		p.setAside(path, pod)
	}
}

// excludedPodHas reports whether a pod that is not guarded has a volume's bare staging directory.
// The table must be no older than the files that were found, or it could lack the pod that has written them.
func (p *pass) excludedPodHas(volume fault.VolumeID) bool {
	table, err := p.Tables.Table()
	if err != nil {
		return true
	}
	for m := range table.Visible(func(fuse bool, path string) bool { return !fuse && p.Dir.Contains(path) }) {
		if pod, inPod := p.Dir.PodOf(m.Path); inPod && kubelet.IsBindOfStaging(m, volume) && !p.orders.Guards(pod, volume) {
			return true
		}
	}
	return false
}
