package wire

import (
	"bytes"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const session = 0x0102030405060708

var greeting = Hello{Version: Version, Session: session + 2, Agent: 77}

// arrivals is a stream on which each part comes by itself.
func arrivals(parts ...[]byte) io.Reader {
	readers := make([]io.Reader, len(parts))
	for i, part := range parts {
		readers[i] = bytes.NewReader(part)
	}
	return io.MultiReader(readers...)
}

func frameOf(t *testing.T, session uint64, data []byte) []byte {
	t.Helper()
	frame, err := Frame(session, &Chunk{Data: data})
	require.NoError(t, err)
	return frame
}

func requireMessage(t *testing.T, r *Reader, session uint64, want []byte) {
	t.Helper()
	var chunk Chunk
	require.NoError(t, r.Message(session, &chunk))
	require.True(t, bytes.Equal(want, chunk.GetData()), "want %d bytes, got %d", len(want), len(chunk.GetData()))
}

func TestTheEncodingNeverChanges(t *testing.T) {
	assert.Equal(t, "\x04\x00\x00\x00"+"\x12\x02hi"+"\x08\x07\x06\x05\x04\x03\x02\x01", string(frameOf(t, session, []byte("hi"))))
	assert.Equal(t, "\x99\x90\x8d\x94\x9b\xd2\x97\x9a\x93\x93\x90\xde"+"\x01\x00\x00\x00"+"\x02\x00\x00\x00\x00\x00\x00\x00"+"\x03\x00\x00\x00\x00\x00\x00\x00",
		string(Hello{Version: 1, Session: 2, Agent: 3}.Bytes()))
}

func TestFramesSurviveAnyChunking(t *testing.T) {
	for seed := range byte(60) {
		source := rand.NewChaCha8([32]byte{seed})
		random, scale := rand.New(source), []int{4, 100, 3 * readSize}[seed%3]
		var messages, parts [][]byte
		var stream []byte
		for range 12 {
			data := make([]byte, random.IntN(scale))
			_, _ = source.Read(data)
			messages, stream = append(messages, data), append(stream, frameOf(t, session, data)...)
		}
		for longest := 1 + random.IntN(8*scale); len(stream) > 0; {
			size := min(len(stream), 1+random.IntN(longest))
			parts, stream = append(parts, stream[:size]), stream[size:]
		}
		r := NewReader(arrivals(parts...), MaxReply)
		for _, want := range messages {
			requireMessage(t, r, session, want)
		}
		require.ErrorIs(t, r.Message(session, &Chunk{}), io.EOF)
	}
}

func TestAHelloAfterAnyPartialFrameResynchronises(t *testing.T) {
	whole, hello := frameOf(t, session, []byte("whole")), greeting.Bytes()
	broken := frameOf(t, session, bytes.Repeat([]byte("broken "), 8))
	for cut := range len(broken) {
		for split := range len(hello) {
			r := NewReader(arrivals(whole, slices.Concat(broken[:cut], hello[:split]), hello[split:], frameOf(t, greeting.Session, []byte("next"))), MaxReply)
			requireMessage(t, r, session, []byte("whole"))
			require.ErrorIs(t, r.Message(session, &Chunk{}), ErrDesync, "cut at %d, split at %d", cut, split)
			got, err := r.Hello()
			require.NoError(t, err, "cut at %d, split at %d", cut, split)
			require.Equal(t, greeting, got)
			requireMessage(t, r, greeting.Session, []byte("next"))
		}
	}
}

func TestOnlyTheLastOfSeveralHellosCounts(t *testing.T) {
	stale := slices.Concat(make([]byte, 3*readSize+1), Hello{Version: Version, Session: session}.Bytes(), greeting.Bytes())
	got, err := NewReader(bytes.NewReader(stale), MaxReply).Hello()
	require.NoError(t, err)
	assert.Equal(t, greeting, got)
}

func TestAHelloInsideDataIsData(t *testing.T) {
	data := slices.Concat(greeting.Bytes(), []byte("and more"))
	requireMessage(t, NewReader(arrivals(frameOf(t, session, data)), MaxReply), session, data)
}

func TestAFrameCompletedByForeignBytesIsRefused(t *testing.T) {
	frame := frameOf(t, session, []byte("the rest of this never came"))
	for cut := lengthSize; cut < len(frame); cut++ {
		r := NewReader(arrivals(frame[:cut], bytes.Repeat([]byte("x"), len(frame))), MaxReply)
		require.ErrorIs(t, r.Message(session, &Chunk{}), ErrDesync, "cut at %d", cut)
	}
}

func TestAFrameThatIsNoMessageIsRefused(t *testing.T) {
	frame := binary.LittleEndian.AppendUint64([]byte{1, 0, 0, 0, 0xff}, session)
	assert.ErrorIs(t, NewReader(arrivals(frame), MaxReply).Message(session, &Chunk{}), ErrDesync)
}

func TestAnOversizeFrameIsRefusedByItsLengthAlone(t *testing.T) {
	data := make([]byte, 100)
	frame := frameOf(t, session, data)
	size := len(frame) - lengthSize - sessionSize
	requireMessage(t, NewReader(arrivals(frame), size), session, data)
	for _, length := range [][]byte{frame[:lengthSize], {0xff, 0xff, 0xff, 0xff}} {
		err := NewReader(arrivals(length), size-1).Message(session, &Chunk{})
		require.ErrorIs(t, err, ErrDesync)
		assert.ErrorContains(t, err, "over the limit")
	}
}

func TestAHugeFrameDoesNotPinItsMemory(t *testing.T) {
	huge := make([]byte, 3*MaxReply)
	r := NewReader(arrivals(frameOf(t, session, huge), frameOf(t, session, nil)), MaxRequest)
	requireMessage(t, r, session, huge)
	requireMessage(t, r, session, nil)
	assert.Less(t, cap(r.buffer), MaxReply)
}
