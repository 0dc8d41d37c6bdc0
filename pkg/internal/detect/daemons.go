package detect

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// seekDaemons finds the process of each connection whose state has changed. After a death, nothing would show which that was, or in which pod.
func (o *owner) seekDaemons() {
	if o.seekingDaemons || !o.seesContainers {
		return
	}
	sought := map[fault.Device]*conn{}
	for device, c := range o.records.conns {
		if c.daemonDue && c.end == nil {
			c.daemonDue, sought[device] = false, c
		}
	}
	if len(sought) == 0 {
		return
	}
	o.seekingDaemons = true
	o.tasks.Go(func() {
		wake.Sleep(o.ctx, daemonDelay)
		began := time.Now()
		found := o.helper.FindDaemons(o.ctx, o.opts.KubeletDir, slices.Collect(maps.Keys(sought)))
		o.post(func() {
			for device, c := range sought {
				// Device numbers are reused at once, and an ended connection keeps the daemon that it had.
				if status := c.handle.Status(); status == probe.Up || status != probe.Gone && found[device] != nil {
					c.daemon, o.unpublished = found[device], true
				}
			}
		})
		wake.Sleep(o.ctx, min(daemonShare*time.Since(began), longestDaemonPause))
		o.post(func() {
			o.seekingDaemons = false
			o.seekDaemons()
		})
	})
}
