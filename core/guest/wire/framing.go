// Package wire holds the agent protocol's messages and their framing.
//
// A virtio-serial port is one endless byte stream: a new connection may find
// half a frame of the last one in it. So each connection opens with a Hello,
// after which the host sends nothing until it is answered. A reader can thus
// spot a Hello at the end of what has arrived, even in the middle of a frame,
// without scanning the data. Each frame ends with its session's number, which
// exposes one that foreign bytes completed.
package wire

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"slices"

	"google.golang.org/protobuf/proto"
)

const (
	// Version is the newest protocol version.
	Version = 1
	// VsockPort is where the agent listens when the channel is vsock.
	VsockPort = 52
	// SerialArgument on the kernel command line selects a virtio-serial port over vsock.
	SerialArgument = "forkd.channel=serial"
	// DefaultPath is the PATH of a job whose environment has none.
	DefaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// MaxData is the usual most of input or output in one message.
	MaxData = 256 << 10
	// MaxBulk bounds it in a long transfer, which so takes fewer round trips.
	MaxBulk = 3 * MaxData
	// MaxNote bounds a process's note.
	MaxNote = 8 << 10
	// MaxVolumeData bounds one read or write of a volume, and so an append that is atomic.
	MaxVolumeData = 512 << 10
	// MaxVolumeCalls bounds the calls in one reply.
	MaxVolumeCalls = 16
	// MaxRequest bounds a frame from the host.
	MaxRequest = 64 << 20
	// MaxReply bounds a frame from the guest.
	MaxReply = 1 << 20

	lengthSize  = 4
	sessionSize = 8
	magicSize   = 12
	helloSize   = magicSize + 4 + sessionSize + 8
	readSize    = 4 << 10
)

// magic is computed so that a file which holds forkd itself does not contain it.
var magic = func() []byte {
	text := []byte("forkd-hello!")
	for i := range text {
		text[i] ^= 0xff
	}
	return text
}()

// ErrDesync means that the bytes read are no frame of this session.
var ErrDesync = errors.New("the channel is out of step")

// Hello opens a session, and answers one with the same Session. An agent that
// has just started announces itself with Session 0.
type Hello struct {
	Version uint32
	Session uint64
	// Agent differs for each start of the agent, whose jobs end with it.
	Agent uint64
}

// Bytes encodes the Hello.
func (h Hello) Bytes() []byte {
	out := append(make([]byte, 0, helloSize), magic...)
	out = binary.LittleEndian.AppendUint32(out, h.Version)
	out = binary.LittleEndian.AppendUint64(out, h.Session)
	return binary.LittleEndian.AppendUint64(out, h.Agent)
}

// Frame encodes one message of a session.
func Frame(session uint64, message proto.Message) ([]byte, error) {
	return frameIn(nil, session, message)
}

// frameIn is Frame that overwrites buffer, if that has room.
func frameIn(buffer []byte, session uint64, message proto.Message) ([]byte, error) {
	out := slices.Grow(buffer[:0], lengthSize+proto.Size(message)+sessionSize)[:lengthSize]
	out, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(out, message)
	if err != nil {
		return nil, err
	}
	binary.LittleEndian.PutUint32(out, uint32(len(out)-lengthSize))
	return binary.LittleEndian.AppendUint64(out, session), nil
}

// Reader splits a byte stream into Hellos and frames.
type Reader struct {
	source   io.Reader
	maxFrame int
	buffer   []byte
	// used counts the bytes of buffer that were handed out already. The last of
	// them stay, because they may be the start of a Hello.
	used int
	// spare is a buffer that Request has lent, and got back.
	spare chan []byte
}

// NewReader reads frames of at most maxFrame bytes.
func NewReader(source io.Reader, maxFrame int) *Reader {
	return &Reader{source: source, maxFrame: maxFrame, spare: make(chan []byte, 1)}
}

// Hello discards input until what has arrived ends with a Hello.
func (r *Reader) Hello() (Hello, error) {
	for !r.endsWithHello() {
		r.used = len(r.buffer)
		if err := r.fill(0); err != nil {
			return Hello{}, err
		}
	}
	fields := r.buffer[len(r.buffer)-helloSize+magicSize:]
	r.buffer, r.used = r.buffer[:0], 0
	return Hello{
		Version: binary.LittleEndian.Uint32(fields),
		Session: binary.LittleEndian.Uint64(fields[4:]),
		Agent:   binary.LittleEndian.Uint64(fields[4+sessionSize:]),
	}, nil
}

// Message decodes the session's next frame. After ErrDesync, call Hello.
func (r *Reader) Message(session uint64, message proto.Message) error {
	encoded, err := r.next(session)
	if err != nil {
		return err
	}
	return decode(encoded, message)
}

// next returns a message that is valid until the next read.
func (r *Reader) next(session uint64) ([]byte, error) {
	for {
		unread, missing := r.buffer[r.used:], 0
		if len(unread) >= lengthSize {
			size := int(binary.LittleEndian.Uint32(unread))
			if size > r.maxFrame {
				return nil, fmt.Errorf("%w: a frame of %d bytes, over the limit of %d", ErrDesync, size, r.maxFrame)
			}
			// A whole frame comes first, since its data may look like a Hello.
			if missing = lengthSize + size + sessionSize - len(unread); missing <= 0 {
				r.used += lengthSize + size + sessionSize
				if binary.LittleEndian.Uint64(unread[lengthSize+size:]) != session {
					return nil, fmt.Errorf("%w: a frame of another session", ErrDesync)
				}
				return unread[lengthSize:][:size], nil
			}
		}
		if len(unread) > 0 && r.endsWithHello() {
			return nil, ErrDesync
		}
		if err := r.fill(missing); err != nil {
			return nil, err
		}
	}
}

func decode(encoded []byte, message proto.Message) error {
	if err := proto.Unmarshal(encoded, message); err != nil {
		return fmt.Errorf("%w: %w", ErrDesync, err)
	}
	return nil
}

func (r *Reader) endsWithHello() bool {
	start := len(r.buffer) - helloSize
	return start >= 0 && bytes.HasPrefix(r.buffer[start:], magic)
}

// fill reads once, into room for at least the missing bytes.
func (r *Reader) fill(missing int) error {
	if drop := r.used - helloSize; drop > 0 {
		kept := r.buffer[drop:]
		if cap(r.buffer) > 2*MaxReply && missing == 0 {
			r.buffer = nil // one huge frame must not pin its memory
		}
		r.buffer, r.used = append(r.buffer[:0], kept...), helloSize
	}
	r.buffer = slices.Grow(r.buffer, max(missing, readSize))
	n, err := r.source.Read(r.buffer[len(r.buffer):cap(r.buffer)])
	r.buffer = r.buffer[:len(r.buffer)+n]
	if n > 0 {
		return nil
	}
	return err
}

// MaxRanges is the most that one Ranges has.
const MaxRanges = 32768
