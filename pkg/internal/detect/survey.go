package detect

import (
	"context"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/kubelet"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
)

// Deaths show in fusectl, so a healthy daemon is only asked now and then, to
// find hangs. A probe's cost grows with the node's mounts, so on a large node
// the daemons take turns in groups. Probing a group at once saves wake-ups.
const (
	scansPerProbe = 6
	probeGroup    = 200
)

// survey is the slow path: it brings the tables up to date, so that a trigger finds all that it needs.
func (d *Detector) survey(ctx context.Context, scan bool) error {
	started := time.Now()
	if d.control == nil {
		if err := d.openControl(ctx); err != nil {
			return err
		}
	}
	if d.control != nil {
		if err := d.readTables(ctx); err != nil {
			return err
		}
	}
	d.sweep(ctx, fault.Scan)
	sightings, plain := d.viewContainers(scan)

	d.mu.Lock()
	defer d.mu.Unlock()
	if scan {
		d.scans++
		d.health.LastScan = time.Now()
	}
	groups := uint64(1 + max(0, len(d.layout.sites)-1)/probeGroup)
	for _, c := range d.conns {
		if found, viewed := sightings[c]; viewed {
			d.sight(c, found)
		}
		turn := d.scans%(groups*scansPerProbe) == c.id%groups*scansPerProbe
		due := c.state == fault.Unprobed || c.ended || scan && (c.state != fault.Healthy || turn)
		if due && c.state != fault.Dead {
			d.probeInHelper(ctx, c)
		}
		d.suspectStagings(c)
	}
	d.plain = plain
	d.surveyed = started
	d.judgeStagings()
	d.publish()
	return nil
}

// readTables matches mounts to connections. Device numbers are reused at once,
// so the order matters: a handle that was opened before the mount table was
// read, and still refers to a connection afterwards, owns the mounts of its number.
func (d *Detector) readTables(ctx context.Context) error {
	version := d.watch.Version()
	added, err := d.trackConnections(version)
	if err != nil {
		return err
	}
	if !added && d.layout.sites != nil && version == d.layout.version && !d.layout.incomplete {
		d.askDrivers(ctx)
		return nil
	}
	next, err := readLayout(d.opts.KubeletDir, d.opts.Everything, d.layout)
	if err != nil {
		return err
	}
	next.version = version
	for path, use := range d.layout.uses {
		if d.layout.occupied[path] && !next.occupied[path] {
			d.vacated[path] = use
		}
	}
	orphans := map[fault.Device]bool{}
	for device := range next.sites {
		if c := d.conns[device]; c == nil || c.handle.Status() == probe.Gone {
			orphans[device] = true
		}
	}
	d.learnDrivers(next)
	d.askDrivers(ctx)

	d.mu.Lock()
	defer d.mu.Unlock()
	d.layout = next
	for device, c := range d.conns {
		site := next.sites[device]
		if orphans[device] {
			site = nil
		}
		if site != nil && c.site == nil {
			d.newConnection.Raise()
		}
		c.site, c.everUsed = site, c.everUsed || site != nil && len(site.uses) > 0
		d.describe(c)
		d.suspectStagings(c)
	}
	return nil
}

// trackConnections is the only writer of d.conns, so it reads that without the lock that the fast path needs.
func (d *Detector) trackConnections(version uint64) (added bool, err error) {
	devices, err := d.control.List()
	if err != nil {
		return false, err
	}
	for device, c := range d.conns {
		if (c.site == nil || version != d.layout.version) && c.handle.Status() == probe.Gone {
			c.handle.Close()
			d.mu.Lock()
			delete(d.conns, device)
			d.mu.Unlock()
		}
	}
	for _, device := range devices {
		if d.conns[device] != nil {
			continue
		}
		handle, err := d.control.Open(device)
		if err != nil {
			continue // it has gone since the listing
		}
		d.mu.Lock()
		d.lastID++
		d.conns[device] = &conn{id: d.lastID, device: device, handle: handle, opened: time.Now()}
		d.mu.Unlock()
		added = true
	}
	return added, nil
}

// viewContainers reads containers' own mount tables, but only while a
// connection is dead or a volume has lost its mount.
func (d *Detector) viewContainers(scan bool) (sightings map[*conn][]fault.Sighting, plain []fault.Use) {
	for path := range d.vacated {
		if d.layout.occupied[path] || kubelet.TornDown(filepath.Dir(path)) {
			delete(d.vacated, path)
		}
	}
	ended := map[fault.Device]*conn{}
	sightings = map[*conn][]fault.Sighting{}
	d.mu.Lock()
	for _, c := range d.conns {
		// No container can come by a mount that is neither on the host nor in another container.
		if c.ended && (!c.viewed || c.site != nil || len(c.sightings) > 0) {
			ended[c.device], sightings[c] = c, nil
		}
	}
	for _, use := range d.layout.bareUses {
		if d.drivers[use.Volume.Driver].servesFUSE {
			plain = append(plain, use)
		}
	}
	// Every pod that stops vacates its volumes for a moment, so those wait for the scan.
	vacancies := len(d.vacated) > 0 && (scan || len(d.plain) > 0)
	d.mu.Unlock()
	if !d.seesContainers || len(ended) == 0 && !vacancies {
		return nil, plain
	}

	kubelet.Views(func(view kubelet.View) {
		for m := range view.Table.Visible(func(fuse bool, _ string) bool { return fuse || len(d.vacated) > 0 }) {
			// A pod that mounts kubelet's directory sees every volume; none of them is its own.
			if c := ended[m.Device]; c != nil && !d.opts.KubeletDir.Contains(m.Path) {
				sightings[c] = append(sightings[c], fault.Sighting{Pod: view.Pod, Path: m.Path, Covers: m.Covers})
			}
			if _, below, ok := strings.Cut(m.Root, "/"+string(view.Pod)+"/volumes/"); ok && !m.IsFUSE() {
				use, ok := d.vacated[string(d.opts.KubeletDir)+"/pods/"+string(view.Pod)+"/volumes/"+below]
				if ok && !slices.Contains(plain, use) {
					plain = append(plain, use)
				}
			}
		}
	})
	return sightings, plain
}

// sight records which containers hold an ended connection. It needs d.mu.
func (d *Detector) sight(c *conn, sightings []fault.Sighting) {
	if c.handle.Status() == probe.Gone {
		sightings = nil // they may be of its number's next owner
	}
	c.sightings, c.viewed = sightings, true
	// A mount in another namespace cannot be probed, so the kernel's word has to do.
	if c.site == nil && len(sightings) > 0 {
		d.setState(c, fault.Dead, "it is mounted only in containers")
	}
	d.describe(c)
}
