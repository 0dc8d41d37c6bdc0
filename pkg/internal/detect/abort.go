package detect

import (
	"context"
	"fmt"
	"time"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

// Abort ends a connection, if it is still hung. It waits for the detector, and never for a daemon.
func (d *Detector) Abort(ctx context.Context, id uint64) error {
	return d.requestAbort(ctx, abortRequest{id: id, state: fault.Hung, cause: abortedByAgent})
}

// AbortForDrill is Abort for a connection that is healthy.
func (d *Detector) AbortForDrill(ctx context.Context, id uint64) error {
	return d.requestAbort(ctx, abortRequest{id: id, state: fault.Healthy, cause: fault.Cause{Kind: fault.Drill}})
}

var abortedByAgent = fault.Cause{Kind: fault.Aborted, Process: "fusewatch"}

type abortRequest struct {
	id    uint64
	state fault.State // that the connection must have
	cause fault.Cause
	done  chan error
}

func (d *Detector) requestAbort(ctx context.Context, request abortRequest) error {
	request.done = make(chan error, 1)
	select {
	case d.aborts <- request:
		return <-request.done
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (o *owner) abortOnRequest(request abortRequest) error {
	for _, c := range o.records.conns {
		if c.id == request.id && c.state == request.state && c.end == nil {
			return o.abort(c, request.cause)
		}
	}
	return fmt.Errorf("the connection is no longer %s", request.state)
}

func (o *owner) abort(c *conn, cause fault.Cause) error {
	began := time.Now()
	if err := c.handle.Abort(); err != nil {
		return err
	}
	o.records.ended(c, fault.Scan, began)
	c.end.cause = cause
	o.confirm([]*conn{c})
	return nil
}

// releaseUnmounted ends each hung connection that nothing but a probe keeps alive. The kernel would have
// done so at its last unmount, which lets the daemon exit. A request that the daemon has read cannot be withdrawn.
func (o *owner) releaseUnmounted() {
	if !o.questions.Load().MayAbort {
		return
	}
	unmounted := func(c *conn) bool {
		return c.state == fault.Hung && c.probing && c.end == nil && c.site == nil && len(c.host) == 0
	}
	for _, c := range o.records.conns {
		if !o.seesContainers || !unmounted(c) || c.release.running {
			continue
		}
		if pause := time.Until(c.release.retryAt); pause > 0 {
			o.rejudgeIn(pause)
			continue
		}
		c.release.running = true
		points := c.mountPoints()
		o.tasks.Go(func() {
			free := o.helper.OnlyProbesHold(o.ctx, c.device, points)
			o.post(func() {
				c.release = release{tries: c.release.tries + 1, retryAt: time.Now().Add(wake.Doubled(firstRelease, lastRelease, c.release.tries))}
				if o.unpublished = true; free && unmounted(c) && o.questions.Load().MayAbort && o.abort(c, abortedByAgent) == nil {
					o.opts.Log.Info("ended a hung connection that was mounted nowhere, and that only a probe kept alive", "device", c.device.String())
				}
			})
		})
	}
}

// release paces the searches for what else holds a connection.
type release struct {
	running bool
	tries   int
	retryAt time.Time
}
