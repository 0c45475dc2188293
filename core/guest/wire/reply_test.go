package wire

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestAReplyThatIsWrittenInPartsIsReadWhole(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var stream bytes.Buffer
	var buffer []byte
	reader := NewReader(&stream, MaxReply)
	for id := range uint64(200) {
		output := &Output{Offset: id * random.Uint64N(1<<40)}
		for i := range random.IntN(5) {
			size := []int{1, 127, 128, 16 << 10, 32<<10 - 1, 32 << 10, 200 << 10}[random.IntN(7)]
			output.Chunks = append(output.Chunks, &Chunk{Stream: Stream(random.IntN(3)), Data: append(bytes.Repeat([]byte{byte(i)}, size-1), 0xee)})
		}
		if id%2 == 0 {
			output.Exit = &Exit{Code: -9}
		}
		sent, received := &Reply{Id: id, Result: &Reply_Output{Output: output}}, new(Reply)
		var err error
		buffer, err = WriteReply(&stream, buffer, 7, sent)
		require.NoError(t, err)
		require.NoError(t, reader.Message(7, received))
		require.True(t, proto.Equal(sent, received), "reply %d", id)
	}
}
