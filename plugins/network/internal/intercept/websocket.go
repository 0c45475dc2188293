package intercept

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
	"math"
)

// The bits of a websocket frame's first two bytes (RFC 6455, 5.2).
const (
	finalBit, reservedBits, controlBit, opcodeBits = 0x80, 0x70, 0x08, 0x0f
	maskedBit                                      = 0x80
	length16, length64                             = 126, 127
)

// maxFramePiece is how much of a frame is read at once. A longer one is passed on in fragments.
const maxFramePiece = 64 << 10

var errBadFrame = errors.New("a websocket frame cannot be read")

// frames masks the messages that a websocket server sends, however they are fragmented.
type frames struct {
	source        *bufio.Reader
	data, control *mask
	// first is the first byte of the frame being read, of which left bytes are still to come.
	first byte
	left  uint64
}

func maskFrames(source io.Reader, disguises []disguise) io.Reader {
	f := &frames{source: bufio.NewReader(source), data: newMask(disguises), control: newMask(disguises)}
	return &pieces{next: f.next}
}

func (f *frames) next() ([]byte, error) {
	if f.left == 0 {
		if err := f.readHeader(); err != nil {
			return nil, err
		}
	}
	payload := make([]byte, min(f.left, maxFramePiece))
	if _, err := io.ReadFull(f.source, payload); err != nil {
		return nil, err
	}
	f.left -= uint64(len(payload))
	first, m := f.first, f.data
	if first&controlBit != 0 {
		m = f.control
	}
	if f.left > 0 {
		first, f.first = first&^finalBit, first&^opcodeBits
	}
	m.add(payload)
	if first&finalBit != 0 {
		return newFrame(first, m.giveAll()), nil
	}
	return newFrame(first, m.givePromptly()), nil
}

func (f *frames) readHeader() error {
	var header [2]byte
	if _, err := io.ReadFull(f.source, header[:]); err != nil {
		return err
	}
	// Either would make the payload unreadable.
	if header[0]&reservedBits != 0 || header[1]&maskedBit != 0 {
		return errBadFrame
	}
	f.first, f.left = header[0], uint64(header[1])
	switch f.left {
	case length16:
		var length uint16
		err := binary.Read(f.source, binary.BigEndian, &length)
		f.left = uint64(length)
		return err
	case length64:
		return binary.Read(f.source, binary.BigEndian, &f.left)
	}
	return nil
}

func newFrame(first byte, payload []byte) []byte {
	header := []byte{first, byte(len(payload))}
	if len(payload) > math.MaxUint16 {
		header = binary.BigEndian.AppendUint64([]byte{first, length64}, uint64(len(payload)))
	} else if len(payload) >= length16 {
		header = binary.BigEndian.AppendUint16([]byte{first, length16}, uint16(len(payload)))
	}
	return append(header, payload...)
}
