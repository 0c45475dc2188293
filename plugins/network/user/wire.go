package user

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/network"
)

// maxFrame holds the largest segment that a NIC with offloads hands over.
const maxFrame = 1<<16 + 64

// wire carries a guest's Ethernet frames: one for each Read and each Write.
type wire = io.ReadWriteCloser

// openWire takes either form of an endpoint.
func openWire(endpoint string) (wire, error) {
	info, err := os.Stat(endpoint)
	if err != nil {
		return nil, err
	}
	if info.Mode().Type() == os.ModeSocket {
		conn, err := fsutil.DialUnix(context.Background(), endpoint)
		if err != nil {
			return nil, err
		}
		return &streamWire{Conn: conn, in: bufio.NewReaderSize(conn, 16<<10)}, nil
	}
	var tap network.OwnTap
	if err := fsutil.ReadJSON(endpoint, &tap); err != nil {
		return nil, err
	}
	return openTap(tap)
}

// streamWire puts each frame's length before it.
type streamWire struct {
	net.Conn
	in  *bufio.Reader
	out []byte
}

func (w *streamWire) Read(frame []byte) (int, error) {
	var prefix [4]byte
	if _, err := io.ReadFull(w.in, prefix[:]); err != nil {
		return 0, err
	}
	size := int(binary.BigEndian.Uint32(prefix[:]))
	if size > len(frame) { // it is dropped, as a NIC would
		_, err := w.in.Discard(size)
		return 0, err
	}
	return io.ReadFull(w.in, frame[:size])
}

func (w *streamWire) Write(frame []byte) (int, error) {
	w.out = append(binary.BigEndian.AppendUint32(w.out[:0], uint32(len(frame))), frame...)
	if _, err := w.Conn.Write(w.out); err != nil {
		return 0, fmt.Errorf("sending a frame: %w", err)
	}
	return len(frame), nil
}
