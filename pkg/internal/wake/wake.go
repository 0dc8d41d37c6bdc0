// Package wake tells a goroutine when to look again: on a signal, or after a pause.
package wake

// Signal serves one receiver. Raising it twice before that looks is the same as once.
type Signal chan struct{}

// New returns a signal that is not raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
