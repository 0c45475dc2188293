package guest

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/forkd/forkd/core/guest/wire"
)

func TestCaptureLimitsEachStreamApart(t *testing.T) {
	capture := Capture{Limit: 4}
	write := capture.Sink().Write
	write(wire.Stream_STREAM_STDOUT, []byte("abc"))
	write(wire.Stream_STREAM_TRACEBACK, []byte("1234"))
	assert.False(t, capture.Truncated, "the limit itself fits")
	write(wire.Stream_STREAM_STDOUT, []byte("def"))
	write(wire.Stream_STREAM_STDOUT, []byte("ghi"))
	assert.True(t, capture.Truncated)
	assert.Equal(t, "abcd", string(capture.Bytes(wire.Stream_STREAM_STDOUT)))
	assert.Equal(t, "1234", string(capture.Bytes(wire.Stream_STREAM_TRACEBACK)))
}

func TestCaptureIgnoresStreamsThatItDoesNotKnow(t *testing.T) {
	capture := Capture{Limit: 4}
	for _, stream := range []wire.Stream{-1, 1000} {
		capture.Sink().Write(stream, []byte("from the guest"))
	}
	assert.Equal(t, Capture{Limit: 4}, capture)
}
