package detect

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// driver is what has been seen of a CSI driver, and what it has said.
type driver struct {
	servesFUSE     bool
	mountedStaging bool // a staging mount of its was in the table
	servedUnstaged bool // a live volume of its had no staging mount
	said           kubelet.Driver
}

// stages cannot go by the table alone: a daemon can unmount its staging mount
// on its way out. In doubt it is true, since deleting the pods of a staged
// volume without a hold can lose data.
func (dr driver) stages() bool {
	switch {
	case dr.mountedStaging:
		return true
	case dr.said.Name != "":
		return dr.said.Stages
	default:
		return !dr.servedUnstaged
	}
}

// learnDrivers reads what only the survey writes, so it needs the lock only to write.
func (d *Detector) learnDrivers(l *layout) {
	drivers := maps.Clone(d.drivers)
	for device, site := range l.sites {
		c := d.conns[device]
		for _, volume := range site.staged {
			drivers[volume.Driver] = driver{servesFUSE: true, mountedStaging: true, said: drivers[volume.Driver].said}
		}
		for _, use := range site.uses {
			dr := drivers[use.Volume.Driver]
			if use.Volume.Handle == "" || dr.mountedStaging || d.layout.uses[use.Path] == use && c != nil && c.site != nil {
				continue
			}
			dr.servesFUSE = true
			if _, staged := l.stagings[d.opts.KubeletDir.StagingRecord(use.Volume)]; staged {
				dr.mountedStaging = true
			} else if !dr.servedUnstaged && c != nil && c.handle.Status() == probe.Up {
				// An inline volume is never staged, so it tells nothing of its driver.
				_, dr.servedUnstaged = d.opts.KubeletDir.StagedAt(use.Volume)
			}
			drivers[use.Volume.Driver] = dr
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.drivers = drivers
}

// askDrivers asks the node's plugins about themselves, while a FUSE driver has not answered or seems down.
func (d *Detector) askDrivers(ctx context.Context) {
	d.mu.Lock()
	needed := false
	for _, dr := range d.drivers {
		needed = needed || dr.servesFUSE && dr.said.Name == ""
	}
	for _, staging := range d.stagings {
		needed = needed || !staging.DriverUp
	}
	d.mu.Unlock()
	if !needed {
		return
	}
	var asking sync.WaitGroup
	defer asking.Wait()
	for _, socket := range d.opts.KubeletDir.RegistrationSockets() {
		if time.Since(d.asked[socket]) < 30*time.Second || !kubelet.Accepts(socket) {
			continue
		}
		d.asked[socket] = time.Now()
		asking.Go(func() {
			if said, err := kubelet.AskDriver(ctx, socket); err == nil && said.Name != "" {
				d.mu.Lock()
				defer d.mu.Unlock()
				dr := d.drivers[said.Name]
				dr.said = said
				d.drivers[said.Name] = dr
			}
		})
	}
}

func (d *Detector) recheckStagings(ctx context.Context) {
	d.askDrivers(ctx)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.judgeStagings()
	d.publish()
}

// The methods below need d.mu.

func (d *Detector) mayBeStaged(volume fault.Volume) bool {
	if !d.drivers[volume.Driver].stages() {
		return false
	}
	_, staged := d.opts.KubeletDir.StagedAt(volume)
	return staged
}

// suspectStagings looks at the staging of each volume that a dead connection serves.
func (d *Detector) suspectStagings(c *conn) {
	if c.state != fault.Dead || d.outdated(c) {
		return
	}
	volumes := slices.Clone(c.published.Staged)
	for _, use := range c.published.Uses {
		// A mount nested in a volume, as under autofs, does not come from the staging mount.
		if d.layout.occupied[use.Path] {
			volumes = append(volumes, use.Volume)
		}
	}
	for _, sighting := range c.sightings {
		for _, use := range d.opts.KubeletDir.CSIUses(sighting.Pod) {
			if !d.layout.occupied[use.Path] {
				volumes = append(volumes, use.Volume)
			}
		}
	}
	for _, volume := range volumes {
		if _, known := d.stagings[volume]; !known && d.drivers[volume.Driver].stages() {
			d.judgeStaging(fault.Staging{Volume: volume, Connection: c.published})
		}
	}
}

func (d *Detector) judgeStagings() {
	for _, staging := range d.stagings {
		d.judgeStaging(staging)
	}
}

// judgeStaging keeps a staging on the list until kubelet unstages it or its driver repairs it.
func (d *Detector) judgeStaging(s fault.Staging) {
	dir, dr := d.opts.KubeletDir, d.drivers[s.Volume.Driver]
	at, staged := dir.StagedAt(s.Volume)
	device, mounted := d.layout.stagings[dir.StagingRecord(s.Volume)]
	broken := staged && dr.stages() && (s.StagedAt.IsZero() || s.StagedAt.Equal(at))
	if mounted {
		broken = broken && d.ended(device)
	} else {
		// Some drivers advertise staging but serve each pod by itself.
		broken = broken && !d.servedLive(s.Volume)
	}
	if !broken {
		delete(d.stagings, s.Volume)
		return
	}
	socket := dr.said.Socket
	if socket == "" {
		socket = dir.ConventionalSocket(s.Volume.Driver)
	}
	s.StagedAt, s.Bare, s.DriverUp = at, !mounted, kubelet.Accepts(socket)
	d.stagings[s.Volume] = s
}

// ended also holds for a connection that has just gone, and is still in the layout.
func (d *Detector) ended(device fault.Device) bool {
	c := d.conns[device]
	return d.layout.sites[device] != nil && c != nil && c.ended
}

func (d *Detector) servedLive(volume fault.Volume) bool {
	for _, c := range d.conns {
		uses := func(use fault.Use) bool { return use.Volume == volume }
		if c.site != nil && !c.ended && slices.ContainsFunc(c.site.uses, uses) && c.handle.Status() == probe.Up {
			return true
		}
	}
	return false
}
