package wire

import (
	"bytes"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
)

func TestARequestStaysWholeUntilItIsDone(t *testing.T) {
	source := rand.NewChaCha8([32]byte{1})
	random := rand.New(source)
	var sent []*Request
	var stream []byte
	for id := range uint64(60) {
		data := make([]byte, []int{0, 100, 40 << 10, MaxBulk, 2 * MaxReply}[random.IntN(5)])
		_, _ = source.Read(data)
		request := &Request{Id: id, Release: []uint64{id}, Op: &Request_Write{Write: &Write{Job: 7, Offset: id, Data: data, Close: id%2 == 0, Id: id}}}
		if id%7 == 0 {
			request.Op = &Request_Start{Start: &Start{Note: data}}
		}
		frame, err := Frame(session, request)
		require.NoError(t, err)
		sent, stream = append(sent, request), append(stream, frame...)
	}
	r := NewReader(bytes.NewReader(stream), MaxRequest)
	var held []func()
	for _, want := range sent {
		got, done, err := r.Request(session)
		require.NoError(t, err)
		held = append(held, func() {
			require.True(t, proto.Equal(want, got), "request %d", want.GetId())
			done()
		})
		for len(held) > random.IntN(4) {
			held[0]()
			held = held[1:]
		}
	}
}
