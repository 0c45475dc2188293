package ws

import (
	"encoding/json"
	"math"
	"testing"
	"unicode/utf8"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/core/errdefs"
)

func FuzzMessage(f *testing.F) {
	for _, seed := range []string{
		`{"type":"start","args":["cat"],"stdin":true,"timeout_secs":1.5,"pty":{"cols":80,"rows":24}}`,
		`{"type":"attach","process":"p-0123456789abcdef","offset":7,"epoch":1,"ack":true}`,
		`{"type":"signal","signal":"TERM"}`, `{"type":"kill"}{"type":"kill"}`, "{\"type\":\"start\",\"code\":\"\xff\"}", "\x00input",
	} {
		f.Add(false, []byte(seed))
		f.Add(true, []byte(seed))
	}
	f.Fuzz(func(t *testing.T, binary bool, message []byte) {
		request, input, err := decodeMessage(binary, message)
		switch {
		case err != nil:
			require.ErrorIs(t, err, errdefs.Invalid)
			require.Less(t, len(err.Error()), 1024)
		case binary:
			require.Equal(t, message[1:], input)
		default:
			require.True(t, json.Valid(message) && utf8.Valid(message) && request.Type != "")
			if spec, err := codec.ProcessSpec(request.ProcessRequest); err == nil {
				require.Equal(t, request.TimeoutSecs > 0, spec.Timeout > 0)
				require.LessOrEqual(t, max(spec.Terminal.GetCols(), spec.Terminal.GetRows()), uint32(math.MaxUint16))
			}
		}
	})
}
