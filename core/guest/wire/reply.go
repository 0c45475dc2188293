package wire

import (
	"encoding/binary"
	"io"
	"net"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"
)

// WriteReply writes one frame, and returns buffer for the next. Large chunks are written from where they are.
// Protobuf merges the repeats of a field, so each can follow the rest of the reply as an Output of its own.
func WriteReply(stream io.Writer, buffer []byte, session uint64, reply *Reply) ([]byte, error) {
	const worthAWrite, outputField, chunksField, streamField, dataField = 32 << 10, 4, 2, 1, 2
	chunks := reply.GetOutput().GetChunks()
	if !slices.ContainsFunc(chunks, func(chunk *Chunk) bool { return len(chunk.GetData()) >= worthAWrite }) {
		chunks = nil
	} else {
		reply.GetOutput().Chunks = nil
		defer func() { reply.GetOutput().Chunks = chunks }()
	}
	frame, err := frameIn(buffer, session, reply)
	if err != nil {
		return buffer, err
	}
	frame = frame[:len(frame)-sessionSize]
	// The frame is kept without the large data, and each of those with the place where it belongs.
	type insert struct {
		at   int
		data []byte
	}
	var inserts []insert
	size := -lengthSize
	for _, chunk := range chunks {
		data := chunk.GetData()
		inChunk := 1 + protowire.SizeVarint(uint64(chunk.GetStream())) + 1 + protowire.SizeBytes(len(data))
		frame = protowire.AppendVarint(protowire.AppendTag(frame, outputField, protowire.BytesType), uint64(1+protowire.SizeBytes(inChunk)))
		frame = protowire.AppendVarint(protowire.AppendTag(frame, chunksField, protowire.BytesType), uint64(inChunk))
		frame = protowire.AppendVarint(protowire.AppendTag(frame, streamField, protowire.VarintType), uint64(chunk.GetStream()))
		frame = protowire.AppendVarint(protowire.AppendTag(frame, dataField, protowire.BytesType), uint64(len(data)))
		// The last byte stays with the frame, so that a file which ends like a Hello does not end a write.
		if last := len(data) - 1; len(data) >= worthAWrite {
			inserts, size, data = append(inserts, insert{len(frame), data[:last]}), size+last, data[last:]
		}
		frame = append(frame, data...)
	}
	binary.LittleEndian.PutUint32(frame, uint32(size+len(frame)))
	frame = binary.LittleEndian.AppendUint64(frame, session)
	var parts net.Buffers
	written := 0
	for _, each := range inserts {
		parts, written = append(parts, frame[written:each.at], each.data), each.at
	}
	parts = append(parts, frame[written:])
	_, err = parts.WriteTo(stream)
	return frame, err
}
