package uffd

import (
	"encoding/json"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

func regionOf(t *testing.T, g guest) region {
	var layout regions
	require.NoError(t, json.Unmarshal(g.Handshake(), &layout))
	return layout[0]
}

// send writes the first part with the descriptors, then the other parts, and hangs up.
func send(t *testing.T, socket string, fds []int, parts ...[]byte) {
	conn, err := fsutil.DialUnix(t.Context(), socket)
	require.NoError(t, err)
	defer conn.Close()
	rights := unix.UnixRights(fds...)
	for _, part := range parts {
		_, _, err = conn.(*net.UnixConn).WriteMsgUnix(part, rights, nil)
		require.NoError(t, err)
		rights = nil
	}
}

func TestHandshakeMayComeInPartsAndOnlyOnce(t *testing.T) {
	socket := newHandler(t).prepare("a", fullView(t, "", 8))
	g := guest{conformance.NewFaultingVMM(t, 8*pageSize), t}
	send(t, socket, []int{g.FD}, g.Handshake()[:10], g.Handshake()[10:])
	g.holds(1, span{0, 8})
	_, err := fsutil.DialUnix(t.Context(), socket)
	require.ErrorIs(t, err, unix.ECONNREFUSED)
}

func TestBadHandshakeLosesTheSourceWithItsReason(t *testing.T) {
	h, view := newHandler(t), fullView(t, "", 2)
	g := guest{conformance.NewFaultingVMM(t, 2*pageSize), t}
	file, err := os.Open(view.GetPieces()[0].GetPath())
	require.NoError(t, err)
	defer file.Close()
	refused := func(reason string, text []byte, fds ...int) {
		send(t, h.prepare("a", view), fds, text)
		require.Contains(t, h.wait("a"), reason)
		h.release("a")
	}
	refused("exactly one descriptor", g.Handshake())
	refused("exactly one descriptor", g.Handshake(), g.FD, g.FD)
	refused("not a userfaultfd", g.Handshake(), int(file.Fd()))
	refused("unexpected EOF", g.Handshake()[:10], g.FD)
	refused("invalid character", []byte("hello"), g.FD)

	const p, at = pageSize, 1 << 30
	for reason, layout := range map[string]regions{
		"have 0 bytes":           {},
		"have 4096 bytes":        {{at, p, 0, p}},
		"12288 bytes at offset":  {{at, 3 * p, 0, p}},
		"4096 bytes at offset 0": {{at, p, 0, p}, {2 * at, p, 0, p}},
		"overlaps":               {{at, p, 0, p}, {at, p, p, p}},
		"at 0x40000001":          {{at + 1, 2 * p, 0, p}},
		"at 0xfffffffffffff000":  {{1<<64 - p, 2 * p, 0, p}},
		"pages of 2097152":       {{at, 2 * p, 0, 2 << 20}},
	} {
		text, err := json.Marshal(layout)
		require.NoError(t, err)
		refused(reason, text, g.FD)
	}
	g.Touch(g.Regions[0])
	refused("outside the guest's memory", []byte(`[{"base_host_virt_addr":4096,"size":8192,"offset":0,"page_size":4096}]`), g.FD)
	require.Equal(t, 1, descriptorsOf(t, os.Getpid(), "anon_inode:[userfaultfd]"))
}

func TestBadViewIsRefused(t *testing.T) {
	h, path := newHandler(t), writePiece(t, 1, span{0, 4}).GetPath()
	h.prepare("named", fullView(t, "named", 1))
	for name, view := range map[string]*memory.View{
		"none":            nil,
		"part of a page":  {Size: 100},
		"huge":            {Size: 1 << 62},
		"only a file":     {Size: 4 * pageSize, File: path},
		"past the end":    {Size: pageSize, Pieces: []*memory.Piece{pieceOf(path, span{0, 2})}},
		"out of order":    {Size: 4 * pageSize, Pieces: []*memory.Piece{pieceOf(path, one(2)), pieceOf(path, one(1))}},
		"a directory":     {Size: pageSize, Pieces: []*memory.Piece{pieceOf(t.TempDir(), one(0))}},
		"a borrowed name": {Size: 2 * pageSize, Name: "named"},
	} {
		_, err := h.Prepare(t.Context(), &memory.PrepareRequest{Id: "a", View: view})
		require.ErrorIs(t, err, errdefs.Invalid, name)
	}
	require.Len(t, h.sources, 1)
}

func TestProbeSaysWhatToChange(t *testing.T) {
	_, err := handlerIn(t, t.TempDir(), "soon").Probe(t.Context(), &memory.ProbeRequest{})
	require.ErrorIs(t, err, errdefs.Invalid)
	require.ErrorContains(t, err, "record_for")

	conformance.RequireUserfaultfd(t)
	off := filepath.Join(t.TempDir(), "off")
	require.NoError(t, os.WriteFile(off, []byte("0\n"), 0o600))
	for device, fix := range map[string]string{off: "setfacl", off + ".absent": "vm.unprivileged_userfaultfd=1"} {
		err := checkAccessAt(device, off, false)
		require.ErrorIs(t, err, errdefs.Unsupported)
		require.ErrorContains(t, err, fix)
	}
}
