package uffd

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sort"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
)

// maxViewSize bounds the page sets that a request can make the helper allocate.
const maxViewSize = 4 << 40

// view is a snapshot's memory with its files open, so that they may be unlinked.
type view struct {
	name   string
	size   int64
	pieces []layer.Piece
	files  []string
	reader *layer.Reader
	users  int
	// lazyFiles are the files whose pages must be asked for at the socket.
	lazyFiles   []string
	fetchSocket string
}

func openView(request *memory.View) (*view, error) {
	v := &view{name: request.GetName(), size: request.GetSize(), pieces: memory.DecodePieces(request.GetPieces())}
	v.lazyFiles, v.fetchSocket = request.GetArriving(), request.GetArrivalSocket()
	if v.size <= 0 || v.size > maxViewSize || v.size%pageSize != 0 {
		return nil, errdefs.Invalid.Errorf("a guest cannot have %d bytes of memory", v.size)
	}
	if len(v.pieces) == 0 && request.GetFile() != "" {
		return nil, errdefs.Invalid.Errorf("the view has a file and no pieces, and this backend reads pieces")
	}
	var end int64
	needed := map[string]int64{}
	for _, piece := range v.pieces {
		if piece.Offset < end || piece.Length <= 0 || piece.Length > v.size-piece.Offset {
			return nil, errdefs.Invalid.Errorf("the piece of %d bytes at %d is out of order or out of range", piece.Length, piece.Offset)
		}
		end = piece.End()
		needed[piece.Path] = end
	}
	v.files = slices.Sorted(maps.Keys(needed))
	for _, path := range v.files {
		if info, err := os.Stat(path); err == nil && (!info.Mode().IsRegular() || info.Size() < needed[path]) {
			return nil, errdefs.Invalid.Errorf("%s is not a file of at least %d bytes", path, needed[path])
		}
	}
	var err error
	if v.reader, err = layer.NewReader(v.pieces); errors.Is(err, os.ErrNotExist) {
		return nil, errdefs.NotFound.Errorf("the snapshot's memory is missing: %w", err)
	}
	return v, err
}

func (v *view) pageCount() int64 { return v.size / pageSize }

// holeAround returns the pages around this one that no piece touches: none, if one touches it.
func (v *view) holeAround(page int64) span {
	next := sort.Search(len(v.pieces), func(i int) bool { return v.pieces[i].End() > page*pageSize })
	hole := span{0, v.pageCount()}
	if next > 0 {
		hole.first = (v.pieces[next-1].End() + pageSize - 1) / pageSize
	}
	if next < len(v.pieces) {
		hole.end = v.pieces[next].Offset / pageSize
	}
	if page >= hole.end {
		return span{}
	}
	return hole
}

// views holds the named views in use, which their instances share.
type views map[string]*view

func (vs views) acquire(request *memory.View) (*view, error) {
	v := vs[request.GetName()]
	if v == nil {
		var err error
		if v, err = openView(request); err != nil {
			return nil, err
		}
		if v.name != "" {
			vs[v.name] = v
		}
	} else if v.size != request.GetSize() {
		return nil, errdefs.Invalid.Errorf("the view %.80q has %d bytes, not %d", v.name, v.size, request.GetSize())
	}
	v.users++
	return v, nil
}

func (vs views) release(v *view) {
	if v.users--; v.users == 0 {
		delete(vs, v.name)
		_ = v.reader.Close()
	}
}
