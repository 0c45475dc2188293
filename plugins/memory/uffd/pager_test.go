package uffd

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

func TestLayersAndHolesOfALargeGuest(t *testing.T) {
	const low, size = 3 << 30 / pageSize, 4 << 30 / pageSize
	view := &memory.View{Size: size * pageSize, Pieces: []*memory.Piece{
		writePiece(t, 1, span{0, 3}), writePiece(t, 2, one(3)), writePiece(t, 3, span{low - 9, low + 9}), writePiece(t, 4, one(size-1)),
	}}
	g := guest{conformance.NewFaultingVMM(t, low*pageSize, (size-low)*pageSize), t}
	g.Connect(newHandler(t).prepare("large", view))
	g.holds(1, span{0, 3})
	g.holds(2, one(3))
	g.holds(0, span{4, 1000})
	g.holds(3, span{low - 9, low})
	high := g.Regions[1]
	require.True(t, bytes.Equal(append(content(3, span{low, low + 9}), zeroPage[:]...), g.Read(high[:10*pageSize])))
	require.True(t, bytes.Equal(content(4, one(size-1)), g.Read(high[len(high)-pageSize:])))
}

func TestPiecesNeedNotBeWholePages(t *testing.T) {
	piece := writePiece(t, 1, span{0, 4})
	piece.Offset, piece.Length = pageSize+100, pageSize
	g := newHandler(t).spawn("a", &memory.View{Size: 4 * pageSize, Pieces: []*memory.Piece{piece}})
	want := make([]byte, 4*pageSize)
	copy(want[piece.Offset:], content(1, span{0, 4})[piece.Offset:][:piece.Length])
	g.holds(0, one(3))
	require.True(t, bytes.Equal(want, g.Read(g.Regions[0])))
}

func TestReadAheadIsSmallForALoneFaultAndGrowsForAScan(t *testing.T) {
	g := newHandler(t).spawn("a", fullView(t, "", 2048))
	g.holds(1, one(2001))
	g.gets(2000, 2001, 2002, 2003)

	faults := 0
	for page := range int64(1024) {
		if !slices.Contains(g.resident(), page) {
			faults++
		}
		g.holds(1, one(page))
	}
	require.LessOrEqual(t, faults, 2*1024/maxReadAhead)
	require.LessOrEqual(t, g.copied(), minReadAhead+1024+maxReadAhead)
}

func TestZerosAreNotCopied(t *testing.T) {
	piece := writePiece(t, 1, one(7)) // the file has zeros before it
	g := newHandler(t).spawn("a", &memory.View{Size: 2048 * pageSize, Pieces: []*memory.Piece{pieceOf(piece.GetPath(), span{0, 8})}})
	g.holds(0, one(600))
	eventually(t, func() bool { return len(g.resident()) == zeroAhead })
	g.holds(0, span{0, 7})
	g.holds(1, one(7))
	g.holds(0, span{8, 2048})
	require.Equal(t, 1, g.copied())
}

func TestReadAheadStepsOverPagesThatAreThere(t *testing.T) {
	g := guest{conformance.NewFaultingVMM(t, 8*pageSize), t}
	fd, err := unix.Dup(g.FD)
	require.NoError(t, err)
	other, err := adoptFaultFD(fd)
	require.NoError(t, err)
	defer other.close()
	_, err = other.place(regionOf(t, g).addressOf(1), pageSize, content(9, one(1)))
	require.NoError(t, err)

	g.Connect(newHandler(t).prepare("a", fullView(t, "", 8)))
	g.holds(1, one(3))
	g.gets(0, 1, 2, 3)
	g.holds(1, one(0))
	g.holds(9, one(1))
	g.holds(1, span{2, 8})
}

func TestRegionOfSeveralMappings(t *testing.T) {
	g := newHandler(t).spawn("a", fullView(t, "", 8))
	require.NoError(t, unix.Mprotect(g.at(one(2)), unix.PROT_READ))
	g.holds(1, span{0, 8})
}

func TestRemovedPagesAreZerosFromThenOn(t *testing.T) {
	g := newHandler(t).spawn("a", fullView(t, "", 64))
	g.holds(1, span{0, 4})
	for _, pages := range []span{{1, 3}, {33, 35}} { // served already, and not yet
		require.NoError(t, unix.Madvise(g.at(pages), unix.MADV_DONTNEED))
		g.holds(1, one(pages.first-1))
		g.holds(0, pages)
		g.holds(1, one(pages.end))
	}
}

func TestFaultsOfSeveralThreadsAmidRemovals(t *testing.T) {
	const threads, each = 4, 1024
	g := newHandler(t).spawn("a", fullView(t, "", threads*each+8))
	balloon := span{threads * each, threads*each + 8}
	var group sync.WaitGroup
	for thread := range int64(threads) {
		group.Go(func() {
			for page := thread; page < threads*each; page += threads {
				assert.True(t, bytes.Equal(content(1, one(page)), <-g.Touch(g.at(one(page)))), "page %d", page)
			}
		})
	}
	for range 300 {
		require.NoError(t, unix.Madvise(g.at(balloon), unix.MADV_DONTNEED))
		g.holds(0, balloon)
	}
	group.Wait()
}

func TestInstancesShareFilesThatMayBeUnlinked(t *testing.T) {
	h, view := newHandler(t), fullView(t, "shared", 64)
	path := view.GetPieces()[0].GetPath()
	var guests []guest
	for i := range 3 {
		guests = append(guests, h.spawn(fmt.Sprint(i), view))
	}
	require.Equal(t, 1, descriptorsOf(t, os.Getpid(), path))
	require.NoError(t, os.Remove(path))
	h.release("0")
	guests[1].holds(1, span{0, 64})
	h.release("1")
	guests[2].holds(1, span{0, 64})
	h.release("2")
	require.Zero(t, descriptorsOf(t, os.Getpid(), path))
}

func TestReadErrorIsReportedAndNeverServedAsZeros(t *testing.T) {
	h, view := newHandler(t), fullView(t, "damaged", 64)
	g := h.spawn("a", view)
	g.holds(1, one(0))
	require.NoError(t, os.Truncate(view.GetPieces()[0].GetPath(), 8*pageSize))
	g.Touch(g.at(one(40)))
	require.Contains(t, h.wait("a"), "reading the snapshot's memory")
	require.Equal(t, []int64{0}, g.resident())
	require.False(t, h.Retire())
	h.release("a")
	require.Empty(t, h.workingSets.sets)
}

func TestVMMThatHasEndedIsNoFailure(t *testing.T) {
	const socketVariable, pages = "UFFD_TEST_SOCKET", 8
	if socket := os.Getenv(socketVariable); socket != "" {
		connect(t, socket, pages*pageSize)
		return
	}
	h, request, socket := newHandler(t), fullView(t, "python", pages), filepath.Join(t.TempDir(), "socket")
	h.record(request, 1)
	listener, err := fsutil.Listen(socket)
	require.NoError(t, err)
	vmm := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
	vmm.Env = append(os.Environ(), socketVariable+"="+socket)
	require.NoError(t, vmm.Run())

	// Its handshake is still queued, and the working set is then loaded into a process that is gone.
	faults, layout, err := awaitVMM(t.Context(), listener, request.GetSize())
	require.NoError(t, err)
	defer faults.close()
	view, err := openView(request)
	require.NoError(t, err)
	defer view.reader.Close()
	require.NoError(t, serve(t.Context(), faults, layout, view, h.workingSets))
}
