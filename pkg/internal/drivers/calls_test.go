package drivers

import "testing"

func FuzzFields(f *testing.F) {
	f.Add([]byte("\x0a\x04\x0a\x02\x08\x01"))
	f.Fuzz(func(t *testing.T, message []byte) {
		for _, value := range fields(message, 1) {
			if len(value) >= len(message) {
				t.Errorf("a field of %d bytes in a message of %d", len(value), len(message))
			}
		}
	})
}
