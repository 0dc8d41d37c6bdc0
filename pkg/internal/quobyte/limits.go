package quobyte

import (
	"net/http"
	"time"
)

// Anything in the cluster can reach the cache, so these bound what its callers can make it allocate.
const (
	// MaxConnections and MaxHeader are for the cache's server.
	MaxConnections = 256
	MaxHeader      = 8 << 10

	maxBody = 1 << 20
	// maxValues is more than fit in a body of real UIDs. Decoding a body of empty objects takes 50 times its size.
	maxValues = 1 << 15
	// Bodies above smallBody take turns. A monitor's are smaller, so a slow sender of large ones does not hold it up.
	smallBody   = 4 << 10
	largeAtOnce = 2
	// A request waits for its turn no longer than a monitor waits for the answer.
	turnPatience = askTimeout
)

// largeOnesInTurn passes only a few large requests on at a time.
func largeOnesInTurn(next http.Handler) http.Handler {
	turns := make(chan struct{}, largeAtOnce)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if lengthUnknown := r.ContentLength < 0; lengthUnknown || r.ContentLength > smallBody {
			select {
			case turns <- struct{}{}:
				defer func() { <-turns }()
			case <-time.After(turnPatience):
				http.Error(w, "the cache is busy with other large requests", http.StatusServiceUnavailable)
				return
			}
		}
		next.ServeHTTP(w, r)
	})
}
