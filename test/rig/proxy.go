package rig

import (
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// Request is one that an agent sent.
type Request struct {
	Method, Path string
	Watch        bool
	Trial        bool // the API server is only asked whether it would do it
	Time         time.Time
}

// Removes reports whether the request is a deletion or an eviction, be it a trial or not.
func (r Request) Removes() bool {
	return r.Method == http.MethodDelete || r.Method == http.MethodPost && strings.HasSuffix(r.Path, "/eviction")
}

// Names reports whether the request is for the object at a path, or for one of its subresources.
func (r Request) Names(path string) bool { return strings.HasPrefix(r.Path+"/", path+"/") }

// Proxy stands between an agent and the real API server, to count its requests and make them fail.
type Proxy struct {
	Address    string
	Kubeconfig string
	Requests   Log[Request]

	t           T
	forward     *httputil.ReverseProxy
	server      *http.Server
	disturbance atomic.Pointer[disturbance]
	observers   Log[func(Request)]
	late        Log[exchange]
	watches     sync.RWMutex
}

type disturbance struct {
	choose func(Request) Fault
	lifted chan struct{}
}

// StartProxy serves plain HTTP, and adds the administrator's credentials.
func StartProxy(t T, api *API) *Proxy {
	t.Helper()
	target, err := url.Parse(api.Host)
	Check(t, err)
	p := &Proxy{Address: FreeAddress(), t: t}
	p.Kubeconfig = WriteKubeconfig(t, "http://"+p.Address, "")
	p.forward = &httputil.ReverseProxy{
		Rewrite:       func(r *httputil.ProxyRequest) { r.SetURL(target) },
		Transport:     api.HTTP.Transport,
		FlushInterval: -1,
		ErrorLog:      log.New(io.Discard, "", 0),
		ModifyResponse: func(r *http.Response) error {
			if r.Request.URL.Query().Has("watch") {
				r.Body = pausable{r.Body, &p.watches}
			}
			return nil
		},
	}
	p.Restore()
	p.Up()
	t.Cleanup(p.Down)
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	query := r.URL.Query()
	request := Request{Method: r.Method, Path: r.URL.Path, Watch: query.Has("watch"), Trial: query.Get("dryRun") == "All", Time: time.Now()}
	p.Requests.Add(request)
	for _, observe := range p.observers.All() {
		observe(request)
	}
	d := p.disturbance.Load()
	if fault := d.choose(request); fault == nil {
		p.forward.ServeHTTP(w, r)
	} else if body, err := io.ReadAll(r.Body); err == nil {
		fault(exchange{p, w, r, body, d.lifted})
	}
}

// Down ends all connections and refuses new ones.
func (p *Proxy) Down() { _ = p.server.Close() }

// CloseIdle empties its clients' pools of connections. A real API server's clients have no pool, but one HTTP/2 connection.
func (p *Proxy) CloseIdle() {
	p.server.SetKeepAlivesEnabled(false)
	p.server.SetKeepAlivesEnabled(true)
}

// Up ends an outage.
func (p *Proxy) Up() {
	p.t.Helper()
	// Just after Down, the old listener may still be open.
	var listener net.Listener
	Eventually(p.t, p.Address+" to be free", func() bool {
		listener, _ = net.Listen("tcp", p.Address)
		return listener != nil
	})
	server := &http.Server{Handler: p}
	p.server = server
	go func() { _ = server.Serve(listener) }()
}

// Disturb gives each request the fault that choose returns, unless that is nil. It lifts the disturbance before it.
func (p *Proxy) Disturb(choose func(Request) Fault) {
	if old := p.disturbance.Swap(&disturbance{choose, make(chan struct{})}); old != nil {
		close(old.lifted)
	}
}

// Fail is Disturb with one fault, for the requests that match.
func (p *Proxy) Fail(match func(Request) bool, fault Fault) {
	p.Disturb(func(r Request) Fault {
		if match(r) {
			return fault
		}
		return nil
	})
}

// Refuse is Disturb with a Refusal of the status that choose returns, unless that is zero.
func (p *Proxy) Refuse(choose func(Request) int) {
	p.Disturb(func(r Request) Fault {
		if status := choose(r); status != 0 {
			return Refusal(status)
		}
		return nil
	})
}

// Restore lifts the disturbance. Requests that still wait for an answer lose their connections.
func (p *Proxy) Restore() { p.Disturb(func(Request) Fault { return nil }) }

// Observe calls f for each request from now on, before the API server sees it.
func (p *Proxy) Observe(f func(Request)) { p.observers.Add(f) }

// PauseWatches holds back what watches report, so that an informer lags.
func (p *Proxy) PauseWatches() (resume func()) {
	p.watches.Lock()
	resume = sync.OnceFunc(p.watches.Unlock)
	p.t.Cleanup(resume)
	return resume
}

// Count returns how many requests, trials aside, had a method and a path that ends in suffix.
func (p *Proxy) Count(method, suffix string) int {
	return len(p.Requests.Where(func(r Request) bool { return !r.Trial && r.Method == method && strings.HasSuffix(r.Path, suffix) }))
}

type pausable struct {
	io.ReadCloser
	gate *sync.RWMutex
}

func (p pausable) Read(buffer []byte) (int, error) {
	n, err := p.ReadCloser.Read(buffer)
	p.gate.RLock()
	defer p.gate.RUnlock()
	return n, err
}
