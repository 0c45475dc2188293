package agent

import (
	"errors"
	"io"
	"slices"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// maxBuffered is how much unread output a job holds before its writer must wait.
	maxBuffered = wire.MaxBulk + wire.MaxData
	// maxChunks bounds a reply's overhead when streams alternate byte by byte.
	maxChunks = 4096
)

// chunk is a run of one stream, within one block.
type chunk struct {
	stream wire.Stream
	data   []byte
	// block is set on the chunk that fills it.
	block []byte
}

// awaitRoom waits while the host is behind, and reports whether output is still wanted. It needs mu.
func (j *job) awaitRoom() bool {
	if j.kept != nil {
		j.awaitReaders()
	}
	for j.kept == nil && (j.end-j.first >= maxBuffered || len(j.chunks) >= 2*maxChunks) && j.exit == nil && !j.abandoned {
		j.changed.Wait()
	}
	return j.exit == nil && !j.abandoned
}

// space is where the next output goes. It needs mu.
func (j *job) space() []byte {
	if len(j.block) == cap(j.block) {
		j.block = blocks.get(j.end)
	}
	return j.block[len(j.block):cap(j.block)]
}

// add takes the first bytes of space as output. It needs mu.
func (j *job) add(stream wire.Stream, size int) {
	at, last := len(j.block), len(j.chunks)-1
	if j.block = j.block[:at+size]; last >= 0 && j.chunks[last].stream == stream && j.chunks[last].block == nil {
		j.chunks[last].data = j.block[at-len(j.chunks[last].data):]
	} else {
		j.chunks, last = append(j.chunks, chunk{stream: stream, data: j.block[at:]}), last+1
	}
	if len(j.block) == cap(j.block) {
		j.chunks[last].block, j.block = j.block, nil
	}
	if j.end += uint64(size); j.kept != nil {
		j.forgetOldest()
	}
	j.changed.Broadcast()
}

// write appends output, and waits while the host is behind. After the job's end it discards.
func (j *job) write(stream wire.Stream, data []byte) {
	j.mu.Lock()
	defer j.mu.Unlock()
	for wanted := j.awaitRoom(); wanted && len(data) > 0; {
		size := copy(j.space(), data)
		j.add(stream, size)
		data = data[size:]
	}
}

// fill is write with no copy: read puts the output in its place, and must not block. It is not called if output is no longer wanted.
func (j *job) fill(stream wire.Stream, read func(space []byte) int) (called bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if !j.awaitRoom() {
		return false
	}
	if size := read(j.space()); size > 0 {
		j.add(stream, size)
	}
	return true
}

// Write makes the job a writer of its standard output. It fails once the job is stopped.
func (j *job) Write(data []byte) (int, error) {
	for piece := range slices.Chunk(data, wire.MaxData) {
		if isClosed(j.stopped) {
			return 0, errStopped
		}
		j.write(wire.Stream_STREAM_STDOUT, piece)
	}
	return len(data), nil
}

// ReadFrom is Write with no copy, for the job's only writer.
func (j *job) ReadFrom(source io.Reader) (total int64, err error) {
	for err == nil {
		j.mu.Lock()
		wanted, space := j.awaitRoom(), j.space()
		if j.mu.Unlock(); !wanted || isClosed(j.stopped) {
			return total, errStopped
		}
		var size int
		if size, err = source.Read(space); size > 0 {
			j.mu.Lock()
			j.add(wire.Stream_STREAM_STDOUT, size)
			j.mu.Unlock()
		}
		total += int64(size)
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return total, err
}

// read waits for output from offset on, or for the job's end.
func (j *job) read(offset uint64, batch bool) *wire.Output {
	wanted := uint64(1)
	if batch {
		wanted = wire.MaxBulk
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.dropBefore(offset)
	for j.exit == nil && !j.abandoned && j.end < offset+wanted && len(j.chunks) < maxChunks {
		j.changed.Wait()
	}
	return j.outputFrom(j.first)
}

// outputFrom returns one reply's worth, which points into the blocks. It needs mu.
func (j *job) outputFrom(offset uint64) *wire.Output {
	offset = min(max(offset, j.first), j.end)
	// Readers are mostly near the end.
	index, at := len(j.chunks), j.end
	for at > offset {
		index--
		at -= uint64(len(j.chunks[index].data))
	}
	output := &wire.Output{Offset: offset}
	skip, left := int(offset-at), wire.MaxBulk
	for _, chunk := range j.chunks[index:min(len(j.chunks), index+maxChunks)] {
		if size := min(len(chunk.data)-skip, left); size > 0 {
			output.Chunks = append(output.Chunks, &wire.Chunk{Stream: chunk.stream, Data: chunk.data[skip : skip+size]})
			left -= size
		}
		skip = 0
	}
	if offset+uint64(wire.MaxBulk-left) == j.end {
		output.Exit = j.exit
	}
	blocks.count(output, 1)
	return output
}

// dropBefore needs mu.
func (j *job) dropBefore(offset uint64) {
	for j.first < min(offset, j.end) {
		oldest := &j.chunks[0]
		size := min(uint64(len(oldest.data)), offset-j.first)
		j.first += size
		if oldest.data = oldest.data[size:]; len(oldest.data) == 0 {
			blocks.put(oldest.block)
			j.chunks[0] = chunk{}
			j.chunks = j.chunks[1:]
		}
	}
	j.changed.Broadcast()
}
