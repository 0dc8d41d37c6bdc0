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
	Time         time.Time
}

// Proxy stands between an agent and the real API server, to count its requests and make outages.
type Proxy struct {
	Address    string
	Kubeconfig string
	Requests   Log[Request]

	t       T
	forward *httputil.ReverseProxy
	server  *http.Server
	refuse  atomic.Pointer[func(Request) int]
	watches sync.RWMutex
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
	p.Refuse(nil)
	p.Up()
	t.Cleanup(p.Down)
	return p
}

func (p *Proxy) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	request := Request{r.Method, r.URL.Path, r.URL.Query().Has("watch"), time.Now()}
	p.Requests.Add(request)
	if refuse := *p.refuse.Load(); refuse != nil {
		if status := refuse(request); status != 0 {
			http.Error(w, "refused by the test", status)
			return
		}
	}
	p.forward.ServeHTTP(w, r)
}

// Down ends all connections and refuses new ones.
func (p *Proxy) Down() { _ = p.server.Close() }

// Up ends an outage.
func (p *Proxy) Up() {
	p.t.Helper()
	listener, err := net.Listen("tcp", p.Address)
	Check(p.t, err)
	server := &http.Server{Handler: p}
	p.server = server
	go func() { _ = server.Serve(listener) }()
}

// Refuse answers each request with the status that f returns, unless that is zero.
func (p *Proxy) Refuse(f func(Request) int) { p.refuse.Store(&f) }

// PauseWatches holds back what watches report, so that an informer lags.
func (p *Proxy) PauseWatches() (resume func()) {
	p.watches.Lock()
	resume = sync.OnceFunc(p.watches.Unlock)
	p.t.Cleanup(resume)
	return resume
}

// Count returns how many requests had a method and a path that ends in suffix.
func (p *Proxy) Count(method, suffix string) int {
	return len(p.Requests.Where(func(r Request) bool { return r.Method == method && strings.HasSuffix(r.Path, suffix) }))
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
