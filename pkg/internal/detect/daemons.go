package detect

import (
	"maps"
	"slices"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/probe"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// seekDaemons finds the process of each new connection. After a death, nothing would show which that was, or in which pod.
func (o *owner) seekDaemons() {
	if o.seekingDaemons || !o.seesContainers {
		return
	}
	sought := map[fault.Device]*conn{}
	for device, c := range o.records.conns {
		if !c.daemonSought && c.end == nil && o.records.probeTargets(c) != nil {
			c.daemonSought, sought[device] = true, c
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
			for device, daemon := range found {
				// Device numbers are reused at once.
				if c := sought[device]; c.handle.Status() != probe.Gone {
					c.daemon, o.unpublished = daemon, true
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
