package agent

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/guest/wire"
)

func textOf(output *wire.Output) string {
	var text []byte
	for _, chunk := range output.GetChunks() {
		text = append(text, chunk.GetData()...)
	}
	return string(text)
}

// begin runs work until it ends or blocks, and returns a way to ask whether it has ended since.
func begin(work func()) (ended func() bool) {
	var done atomic.Bool
	go func() {
		work()
		done.Store(true)
	}()
	synctest.Wait()
	return func() bool {
		synctest.Wait()
		return done.Load()
	}
}

func TestOutputStaysUntilALaterOffsetIsRead(t *testing.T) {
	j, reused := newJob(0), []byte("abcdef")
	j.write(wire.Stream_STREAM_STDOUT, reused)
	clear(reused)
	assert.Equal(t, "abcdef", textOf(j.read(0, false)))
	assert.Equal(t, "abcdef", textOf(j.read(0, false)))
	assert.Equal(t, "ef", textOf(j.read(4, false)))
	late := j.read(0, false)
	assert.EqualValues(t, 4, late.GetOffset(), "the reader is told of the gap")
	assert.Equal(t, "ef", textOf(late))
}

func TestEveryByteArrivesOnceInOrderOnItsStream(t *testing.T) {
	for seed, shape := range []struct{ writes, longest int }{{4 * maxChunks, 2}, {2000, 300}, {60, pipeReadSize}} {
		random, j := rand.New(rand.NewPCG(uint64(seed), 0)), newJob(0)
		var written []*wire.Chunk
		var want, wantStreams, got, gotStreams []byte
		for i := range shape.writes {
			chunk := &wire.Chunk{Stream: wire.Stream(random.IntN(2)), Data: bytes.Repeat([]byte{byte(i)}, 1+random.IntN(shape.longest))}
			written, want = append(written, chunk), append(want, chunk.Data...)
			wantStreams = append(wantStreams, bytes.Repeat([]byte{byte(chunk.Stream)}, len(chunk.Data))...)
		}
		go func() {
			for _, chunk := range written {
				j.write(chunk.Stream, chunk.Data)
			}
			j.finish(&wire.Exit{})
		}()
		for output := new(wire.Output); output.GetExit() == nil; {
			output = j.read(uint64(len(got)), true)
			require.EqualValues(t, len(got), output.GetOffset())
			require.LessOrEqual(t, len(textOf(output)), wire.MaxBulk)
			require.LessOrEqual(t, len(output.GetChunks()), maxChunks)
			for _, chunk := range output.GetChunks() {
				got = append(got, chunk.Data...)
				gotStreams = append(gotStreams, bytes.Repeat([]byte{byte(chunk.Stream)}, len(chunk.Data))...)
			}
		}
		require.True(t, bytes.Equal(want, got) && bytes.Equal(wantStreams, gotStreams), "%+v", shape)
	}
}

func TestAWriterWaitsWhileTheHostIsBehind(t *testing.T) {
	for name, relieve := range map[string]func(*job){
		"the host reads on":    func(j *job) { j.read(1, false) },
		"the job is abandoned": (*job).abandon,
		"the job ends":         func(j *job) { j.finish(&wire.Exit{}) },
	} {
		synctest.Test(t, func(t *testing.T) {
			j := newJob(0)
			j.write(wire.Stream_STREAM_STDOUT, make([]byte, maxBuffered))
			written := begin(func() { j.write(wire.Stream_STREAM_STDOUT, []byte("more")) })
			j.read(0, false)
			assert.False(t, written(), "a read that may be repeated frees nothing")
			relieve(j)
			assert.True(t, written(), name)
		})
	}
}

func TestTinyWritesOnAlternateStreamsAreBoundedToo(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJob(0)
		written := begin(func() {
			for i := range 2*maxChunks + 1 {
				j.write(wire.Stream(i%2), []byte("x"))
			}
		})
		assert.False(t, written())
		assert.Len(t, j.read(1, true).GetChunks(), maxChunks)
		assert.True(t, written())
	})
}

func TestOnlyABatchReadWaitsForMore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJob(0)
		live, batch := begin(func() { j.read(0, false) }), begin(func() { j.read(0, true) })
		assert.False(t, live())
		j.write(wire.Stream_STREAM_STDOUT, []byte("a"))
		assert.True(t, live())
		assert.False(t, batch())
		j.finish(&wire.Exit{})
		assert.True(t, batch())
	})
}

func TestAnAbandonedJobKeepsNothingAndHoldsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		j := newJob(0)
		j.write(wire.Stream_STREAM_STDOUT, []byte("unread"))
		read := begin(func() { j.read(0, true) })
		j.abandon()
		assert.True(t, read())
		for range 3 {
			j.write(wire.Stream_STREAM_STDOUT, make([]byte, maxBuffered))
		}
		assert.Empty(t, j.chunks)
	})
}

func TestOnlyTheTimerCountsAsATimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		expired, released := newJob(time.Minute), newJob(time.Second)
		released.stop(false)
		<-expired.stopped
		for j, want := range map[*job]bool{expired: true, released: false} {
			j.finish(&wire.Exit{TimedOut: true})
			assert.Equal(t, want, j.read(0, false).GetExit().GetTimedOut())
		}
	})
}

func TestABlockIsUsedAgainOnlyWhenNoReplyPointsIntoIt(t *testing.T) {
	blocks = blockPool{}
	j, letter := newJob(0), byte('a')
	next := func() *wire.Output {
		from := j.end
		j.write(wire.Stream_STREAM_STDOUT, bytes.Repeat([]byte{letter}, blockSize))
		letter++
		return j.read(from, false)
	}
	blocks.count(next(), -1)
	slow, text := next(), strings.Repeat("b", blockSize)
	for range 2 * maxSpareBlocks {
		blocks.count(next(), -1)
	}
	require.True(t, textOf(slow) == text) //nolint:testifylint // too long to print
	blocks.count(slow, -1)
	places := map[*byte]bool{}
	for range 100 {
		output := next()
		places[&output.GetChunks()[len(output.GetChunks())-1].GetData()[0]] = true
		blocks.count(output, -1)
	}
	assert.LessOrEqual(t, len(places), 2*maxSpareBlocks)
}
