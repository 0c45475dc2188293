package uffd

import (
	"bytes"
	"encoding/binary"
	"os"
	"path/filepath"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

// patience only keeps a hang from lasting.
const patience = time.Minute

// content gives each page of each layer bytes of its own.
func content(layer byte, pages span) []byte {
	var data []byte
	for page := pages.first; page < pages.end; page++ {
		data = append(data, bytes.Repeat(binary.LittleEndian.AppendUint64(nil, uint64(page)<<8|uint64(layer)), pageSize/8)...)
	}
	return data
}

func writePiece(t *testing.T, layer byte, pages span) *memory.Piece {
	file, err := os.Create(filepath.Join(t.TempDir(), "memory"))
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt(content(layer, pages), pages.first*pageSize)
	require.NoError(t, err)
	return pieceOf(file.Name(), pages)
}

func pieceOf(path string, pages span) *memory.Piece {
	return &memory.Piece{Path: path, Offset: pages.first * pageSize, Length: pages.bytes()}
}

// fullView has one file, of layer 1, and no holes.
func fullView(t *testing.T, name string, pages int64) *memory.View {
	return &memory.View{Name: name, Size: pages * pageSize, Pieces: []*memory.Piece{writePiece(t, 1, span{0, pages})}}
}

// handler is the backend, in the test's own process.
type handler struct {
	*backend
	t *testing.T
}

// newHandler's recordings end with their child, never by the clock.
func newHandler(t *testing.T) handler { return handlerIn(t, t.TempDir(), "1h") }

func handlerIn(t *testing.T, dir, recordFor string) handler {
	h := handler{New(plugin.Env{StateDir: dir, Settings: map[string]string{"record_for": recordFor}}).(*backend), t}
	t.Cleanup(func() {
		for id := range h.sources {
			h.release(id)
		}
	})
	return h
}

func (h handler) prepare(id string, view *memory.View) (socket string) {
	source, err := h.Prepare(h.t.Context(), &memory.PrepareRequest{Id: id, View: view})
	require.NoError(h.t, err)
	return source.GetPath()
}

func (h handler) release(id string) {
	_, err := h.Release(h.t.Context(), &memory.Instance{Id: id})
	require.NoError(h.t, err)
}

func (h handler) wait(id string) (reason string) {
	lost, err := h.Wait(h.t.Context(), &memory.Instance{Id: id})
	require.NoError(h.t, err)
	return lost.GetReason()
}

func (h handler) spawn(id string, view *memory.View) guest {
	return connect(h.t, h.prepare(id, view), view.GetSize())
}

// guest is a VMM with one region.
type guest struct {
	*conformance.FaultingVMM
	t *testing.T
}

func connect(t *testing.T, socket string, size int64) guest {
	g := guest{conformance.NewFaultingVMM(t, size), t}
	g.Connect(socket)
	return g
}

func one(page int64) span { return span{page, page + 1} }

func (g guest) at(pages span) []byte { return g.Regions[0][pages.first*pageSize : pages.end*pageSize] }

// holds checks pages against a layer's content, or against zeros for layer 0.
func (g guest) holds(layer byte, pages span) {
	g.t.Helper()
	want := content(layer, pages)
	if layer == 0 {
		clear(want)
	}
	require.True(g.t, bytes.Equal(want, g.Read(g.at(pages))), "pages %v are not those of layer %d", pages, layer)
}

// resident lists the pages that can be read without a fault.
func (g guest) resident() (pages []int64) {
	region := g.Regions[0]
	flags := make([]byte, len(region)/pageSize)
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&region[0])), uintptr(len(region)), uintptr(unsafe.Pointer(&flags[0])))
	require.Zero(g.t, errno)
	for page, flag := range flags {
		if flag&1 != 0 {
			pages = append(pages, int64(page))
		}
	}
	return pages
}

// gets waits for exactly these pages to arrive.
func (g guest) gets(pages ...int64) {
	g.t.Helper()
	eventually(g.t, func() bool { return len(g.resident()) >= len(pages) })
	require.Equal(g.t, pages, g.resident())
}

// copied counts the pages that are private to the guest, which the page of zeros is not.
func (g guest) copied() (count int) {
	const mappedExclusively = 1 << 56
	pagemap, err := os.Open("/proc/self/pagemap")
	require.NoError(g.t, err)
	defer pagemap.Close()
	entries := make([]byte, len(g.Regions[0])/pageSize*8)
	_, err = pagemap.ReadAt(entries, int64(uintptr(unsafe.Pointer(&g.Regions[0][0]))/pageSize*8))
	require.NoError(g.t, err)
	for ; len(entries) > 0; entries = entries[8:] {
		if binary.LittleEndian.Uint64(entries)&mappedExclusively != 0 {
			count++
		}
	}
	return count
}

func eventually(t *testing.T, condition func() bool) {
	t.Helper()
	require.Eventually(t, condition, patience, time.Millisecond)
}
