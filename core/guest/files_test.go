package guest

import (
	"bytes"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

func TestAFileOperationThatEndsWithoutAResultIsNoSuccess(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, client := newStandIn(t, func(standInCall) *wire.Reply {
			return &wire.Reply{Result: &wire.Reply_Output{Output: &wire.Output{Exit: &wire.Exit{}}}}
		})
		require.ErrorIs(t, client.WriteFile(t.Context(), Path{Name: "a"}, KeepMode, strings.NewReader("a")), errdefs.Unavailable)
	})
}

func TestRecordsMayBeSplitAnywhereAndAreBounded(t *testing.T) {
	var stream bytes.Buffer
	for _, name := range []string{"a", "", strings.Repeat("b", 300), strings.Repeat("c", 2*maxRecord)} {
		_, err := protodelim.MarshalTo(&stream, &wire.FileEvent{Path: []byte(name)})
		require.NoError(t, err)
	}
	var sizes []int
	decoder := decoding(func(event *wire.FileEvent) error {
		sizes = append(sizes, len(event.GetPath()))
		return nil
	})
	var err error
	for err == nil && stream.Len() > 0 {
		_, err = decoder.Write(stream.Next(1))
	}
	require.ErrorIs(t, err, errBadRecord)
	require.Equal(t, []int{1, 0, 300}, sizes)
}
