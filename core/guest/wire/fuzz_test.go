package wire

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// pieces is a stream that arrives a few bytes at a time.
type pieces struct {
	io.Reader
	size int
}

func (p pieces) Read(buffer []byte) (int, error) {
	return p.Reader.Read(buffer[:min(len(buffer), p.size)])
}

func FuzzReader(f *testing.F) {
	const session, maxFrame = 7, 1 << 10
	frame, err := Frame(session, &Reply{Id: 1, Result: &Reply_Output{Output: &Output{Chunks: []*Chunk{{Data: []byte("out")}}}}})
	require.NoError(f, err)
	hello := Hello{Version: Version, Session: session}.Bytes()
	f.Add(slices.Concat(frame, frame, hello, frame), uint8(0))
	f.Add(slices.Concat(frame[:5], hello), uint8(200))
	f.Fuzz(func(t *testing.T, stream []byte, size uint8) {
		r := NewReader(pieces{bytes.NewReader(stream), int(size) + 1}, maxFrame)
		for range len(stream) + 1 {
			err := r.Message(session, new(Reply))
			if errors.Is(err, ErrDesync) {
				_, err = r.Hello()
			}
			require.Less(t, cap(r.buffer), 1<<20)
			if err != nil {
				return
			}
		}
		t.Fatal("it read more messages than the stream has bytes")
	})
}
