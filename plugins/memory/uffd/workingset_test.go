package uffd

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/conformance"
	"github.com/forkd/forkd/core/plugin/memory"
)

// record runs a child that needs these pages, and ends it.
func (h handler) record(view *memory.View, pages ...int64) {
	g := h.spawn("recorded", view)
	for _, page := range pages {
		g.Read(g.at(one(page)))
	}
	h.release("recorded")
}

func (h handler) stored() int {
	names, err := fsutil.Names(h.workingSets.dir)
	require.NoError(h.t, err)
	return len(names)
}

// branchOf replaces the last page of a full view.
func branchOf(t *testing.T, base *memory.View, name string) *memory.View {
	last := base.GetSize()/pageSize - 1
	return &memory.View{Name: name, Size: base.GetSize(), Pieces: []*memory.Piece{
		pieceOf(base.GetPieces()[0].GetPath(), span{0, last}), writePiece(t, 2, one(last)),
	}}
}

func TestLaterChildrenGetTheWorkingSetWithoutAFault(t *testing.T) {
	dir, view := t.TempDir(), fullView(t, "python", 256)
	h := handlerIn(t, dir, "1h")
	h.record(view, 200, 9, 127, 128, 10)
	g := h.spawn("second", view)
	g.gets(9, 10, 127, 128, 200)
	g.holds(1, span{0, 256})

	t.Run("from a new helper, and across regions", func(t *testing.T) {
		g := guest{conformance.NewFaultingVMM(t, 128*pageSize, 128*pageSize), t}
		g.Connect(handlerIn(t, dir, "1h").prepare("third", view))
		g.gets(9, 10, 127)
		g.Regions = g.Regions[1:]
		g.gets(0, 72)
		require.Equal(t, content(1, one(128)), g.Read(g.at(one(0))))
	})
}

func TestRecordingEndsByItself(t *testing.T) {
	h := handlerIn(t, t.TempDir(), "1ms")
	// It inherits, so that there is something to store however late the first fault would come.
	base := fullView(t, "base", 64)
	h.workingSets.end("base", &workingSet{Size: base.GetSize(), Files: []string{base.GetPieces()[0].GetPath()}, Pages: []int64{5}})
	g := h.spawn("a", branchOf(t, base, "branch"))
	eventually(t, func() bool { return h.stored() == 2 })
	g.holds(1, one(33))
	g.gets(5, 32, 33, 34, 35)
}

func TestBranchStartsFromARelativesSet(t *testing.T) {
	h, base := newHandler(t), fullView(t, "base", 64)
	h.record(base, 5, 63)
	branch := branchOf(t, base, "branch")
	g := h.spawn("first", branch)
	g.gets(5, 63)
	g.holds(2, one(63))
	g.holds(1, one(20))
	h.release("first")

	h.spawn("second", branch).gets(5, 20, 63)
	h.spawn("cousin", branchOf(t, base, "cousin")).gets(5, 63)
	stranger := h.spawn("stranger", fullView(t, "stranger", 64))
	stranger.holds(1, one(1))
	stranger.gets(1)
}

func TestSetsAreBoundedInSizeAndNumber(t *testing.T) {
	h, view := newHandler(t), fullView(t, "greedy", 2*maxSetPages)
	h.spawn("first", view).holds(1, span{0, 2 * maxSetPages})
	h.release("first")
	g := h.spawn("second", view)
	eventually(t, func() bool { return len(g.resident()) == maxSetPages })
	for _, set := range h.workingSets.sets {
		require.Len(t, set.Pages, maxSetPages)
	}

	for i := range maxSets + 5 {
		h.workingSets.end(fmt.Sprint(i), &workingSet{Size: pageSize, Pages: []int64{0}})
	}
	require.Equal(t, maxSets, h.stored())
	require.NoFileExists(t, filepath.Join(h.workingSets.dir, "4"))
	require.FileExists(t, filepath.Join(h.workingSets.dir, "5"))
}

func TestSetsOfDeletedViewsAndDamagedOnesAreDropped(t *testing.T) {
	dir, kept, deleted := t.TempDir(), fullView(t, "kept", 8), fullView(t, "deleted", 8)
	h := handlerIn(t, dir, "1h")
	h.record(kept, 1)
	h.record(deleted, 2)
	require.NoError(t, os.Remove(deleted.GetPieces()[0].GetPath()))
	require.True(t, h.Retire())
	require.Equal(t, 1, h.stored())

	for i, text := range []string{`{"size":4096,"pa`, `{"size":4096,"pages":[1]}`, `{"size":8192,"pages":[1,0]}`, `{"size":4096,"pages":[-1]}`} {
		require.NoError(t, os.WriteFile(filepath.Join(h.workingSets.dir, fmt.Sprint(i)), []byte(text), 0o600))
	}
	require.Equal(t, 1, handlerIn(t, dir, "1h").stored())
}

func TestRecordingCanBeTurnedOff(t *testing.T) {
	h := handlerIn(t, t.TempDir(), "0")
	h.record(fullView(t, "python", 8), 1)
	require.Zero(t, h.stored())
}
