package heal

import (
	"fmt"
	"maps"
	"slices"
	"time"
)

func (c *simConn) String() string {
	switch {
	case c == nil:
		return "nothing"
	case c.Plug:
		return fmt.Sprint("plug ", c.ID)
	case c.dead():
		return fmt.Sprint("dead ", c.ID)
	default:
		return fmt.Sprint("live ", c.ID)
	}
}

// trace prints what has changed. Map order and goroutines make a seed's runs differ, so a failure has to be read from its own.
func (w *world) trace() {
	now := map[string]string{
		"node":     fmt.Sprintf("tainted=%v %s agents=%d", w.node.tainted, w.node.value, len(w.agents)),
		"troubles": fmt.Sprintf("%+v", w.troubles),
	}
	for _, v := range w.volumes {
		now[v.Handle] = fmt.Sprintf("%v staged=%v sealed=%v quirks=%v", v.mount, v.record, v.sealed, v.quirks)
	}
	for _, p := range w.pods {
		state := fmt.Sprintf("owner=%q action=%q clings=%v running=%v terminating=%v", p.Owner.Name, p.Annotation, p.clings, p.container != nil, p.Terminating())
		for _, v := range p.volumes {
			if state += "; " + v.Handle; p.targets[v] != nil {
				t := p.targets[v]
				state += fmt.Sprintf(" host=%q container=%q sealed=%v bareBind=%v", t.conn, p.container[v], t.sealed, t.bareBind)
			}
		}
		now[p.Name] = state
	}
	for _, name := range slices.Sorted(maps.Keys(now)) {
		if now[name] != w.traced[name] {
			fmt.Fprintf(w.t.Output(), "time=%s %s: %s\n", time.Now().UTC().Format("2006-01-02T15:04:05.000Z"), name, now[name])
		}
	}
	w.traced = now
}
