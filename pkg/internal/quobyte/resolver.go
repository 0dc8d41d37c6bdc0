package quobyte

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/fusewatch/fusewatch/pkg/internal/fault"
	"github.com/fusewatch/fusewatch/pkg/internal/policy"
	"github.com/fusewatch/fusewatch/pkg/internal/wake"
)

const (
	// askTimeout bounds one request to the cache, and parallelAsks how many are under way.
	askTimeout   = 5 * time.Second
	parallelAsks = 8
	// After a failure, the pause doubles between these two.
	firstRetry, lastRetry = 100 * time.Millisecond, 5 * time.Second
	// While a mount is broken, its pods are checked every stalePoll for an answer that is older than answerAge, or than the monitoring interval.
	stalePoll = time.Second
	answerAge = 5 * time.Second
)

// Resolver stands in for the node's informer, which the monitor's RBAC does not
// allow. It knows only the pods on a broken mount, by asking the cache.
type Resolver struct {
	flags    Flags
	snapshot func() *fault.Snapshot
	log      *slog.Logger
	client   *http.Client
	missed   wake.Signal
	changed  wake.Signal
	warn     sync.Once

	mu      sync.Mutex
	entries map[fault.PodUID]entry
}

type entry struct {
	pod   *policy.Pod // nil if the cache does not know it
	asked time.Time
}

// NewResolver returns a resolver, which asks nothing until Run is called.
func NewResolver(flags Flags, snapshot func() *fault.Snapshot, log *slog.Logger) *Resolver {
	return &Resolver{
		flags: flags, snapshot: snapshot, log: log,
		client: &http.Client{Timeout: askTimeout, Transport: &http.Transport{MaxIdleConnsPerHost: parallelAsks, IdleConnTimeout: 30 * time.Second}},
		missed: wake.New(), changed: wake.New(),
		entries: map[fault.PodUID]entry{},
	}
}

// Get returns a pod, or nil. A pod that has not been asked about is, at once.
func (r *Resolver) Get(key fault.PodUID) *policy.Pod {
	r.mu.Lock()
	defer r.mu.Unlock()
	e, ok := r.entries[key]
	if !ok {
		r.missed.Raise()
	}
	return e.pod
}

// All returns nothing: only restaging and verification need every pod, and the monitor does neither.
func (*Resolver) All() []*policy.Pod { return nil }

// Synced is always true.
func (*Resolver) Synced() bool { return true }

// Trouble is always zero: it matters only to restaging.
func (*Resolver) Trouble() policy.Trouble { return policy.Trouble{} }

// Changed is signalled after the cache has answered. It serves one receiver.
func (r *Resolver) Changed() <-chan struct{} { return r.changed }

// Run asks the cache until ctx ends.
func (r *Resolver) Run(ctx context.Context) {
	defer r.client.CloseIdleConnections()
	var again <-chan time.Time
	for failures := 0; ; {
		missed := r.missed
		if failures > 0 {
			missed = nil
		}
		select {
		case <-ctx.Done():
			return
		case <-missed:
		case <-again:
		}
		due, anyStale := r.due()
		var batches errgroup.Group
		batches.SetLimit(parallelAsks)
		started := time.Now()
		for batch := range slices.Chunk(due, r.flags.BatchSize) {
			batches.Go(func() error { return r.resolve(ctx, batch, started) })
		}
		if err := batches.Wait(); err != nil && ctx.Err() == nil {
			if failures++; failures == 1 {
				r.log.Error("cannot resolve pods through the cache; trying again", "error", err)
			}
			again = time.After(wake.Doubled(firstRetry, lastRetry, failures-1))
			continue
		}
		failures, again = 0, nil
		if anyStale {
			again = time.After(stalePoll)
		}
	}
}

// due lists the pods to ask about, and forgets those that are no longer on a broken mount.
func (r *Resolver) due() (due []staleMount, anyStale bool) {
	volumes := map[fault.PodUID][]string{}
	for _, c := range r.snapshot().Connections {
		for _, use := range c.Uses {
			broken := c.State != fault.Healthy && c.State != fault.Unprobed
			if broken && use.Volume.Driver == r.flags.Driver && !slices.Contains(volumes[use.Pod], use.Name) {
				volumes[use.Pod] = append(volumes[use.Pod], use.Name)
			}
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	maps.DeleteFunc(r.entries, func(key fault.PodUID, _ entry) bool { return volumes[key] == nil })
	for key, names := range volumes {
		if time.Since(r.entries[key].asked) >= min(r.flags.Interval, answerAge) {
			due = append(due, staleMount{key, names})
		}
	}
	return due, len(volumes) > 0
}

func (r *Resolver) resolve(ctx context.Context, batch []staleMount, started time.Time) error {
	answer, err := r.ask(ctx, request{batch, r.flags.Node, r.flags.Driver})
	if err != nil {
		return err
	}
	found := map[fault.PodUID]*policy.Pod{}
	for _, resolved := range answer.Pods {
		if resolved.Name == "" || resolved.Namespace == "" || resolved.UID == "" {
			return errors.New("the cache named a pod without its name, namespace or UID")
		}
		pod := resolved.decode()
		found[pod.Key] = pod
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, mount := range batch {
		pod := found[mount.Pod]
		if pod != nil && pod.Arrived.IsZero() {
			r.warn.Do(func() {
				r.log.Warn("the cache is not fusewatch's and names no owners, so protection is reduced: every pod that it resolves is deleted, gracefully and once")
			})
			// Replacements share a volume, so the loop breaker can still count their rounds.
			pod.Owner.UID, pod.Arrived = pod.Namespace+"/"+slices.Min(mount.Volumes), started
			if known := r.entries[mount.Pod].pod; known != nil {
				pod.Arrived = known.Arrived
			}
		}
		r.entries[mount.Pod] = entry{pod, started}
	}
	r.changed.Raise()
	return nil
}

func (r *Resolver) ask(ctx context.Context, question request) (answer response, err error) {
	body, err := json.Marshal(question)
	if err != nil {
		return answer, err
	}
	post, err := http.NewRequestWithContext(ctx, http.MethodPost, r.flags.ServiceURL, bytes.NewReader(body))
	if err != nil {
		return answer, err
	}
	post.Header.Set("Content-Type", "application/json") // the pod killer's cache refuses a charset
	reply, err := r.client.Do(post)
	if err != nil {
		return answer, err
	}
	defer reply.Body.Close()
	if body, err = io.ReadAll(io.LimitReader(reply.Body, 16*maxBody)); err != nil {
		return answer, err
	}
	if reply.StatusCode != http.StatusOK {
		return answer, fmt.Errorf("the cache answered %d: %.200q", reply.StatusCode, body)
	}
	err = json.Unmarshal(body, &answer)
	return answer, err
}
