package status

import (
	"bytes"
	"io"
	"testing"
	"testing/iotest"
)

type messages [][]byte

func (m *messages) ReadMessage() (int, []byte, error) {
	if len(*m) == 0 {
		return 0, nil, io.EOF
	}
	next := (*m)[0]
	*m = (*m)[1:]
	return 0, next, nil
}

func readMessages(joined string) (string, error) {
	all := messages(bytes.Split([]byte(joined), []byte("|")))
	text, err := io.ReadAll(iotest.OneByteReader(&dataReader{conn: &all}))
	return string(text), err
}

func TestAPortForwardsChannels(t *testing.T) {
	if text, err := readMessages("\x00PP|\x01PP||\x00one |\x07other|\x00two"); text != "one two" || err != nil {
		t.Errorf("the data is %q, %v", text, err)
	}
	if _, err := readMessages("\x00PP|\x01PP|\x01refused"); err == nil || err.Error() != "refused" {
		t.Errorf("the error is %v", err)
	}
}

func FuzzDataReader(f *testing.F) {
	f.Add("\x00P|\x01|\x00data")
	f.Fuzz(func(t *testing.T, joined string) {
		if text, _ := readMessages(joined); len(text) > len(joined) {
			t.Errorf("%q gave %q", joined, text)
		}
	})
}
