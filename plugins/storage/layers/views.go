package layers

import (
	"path/filepath"
	"sort"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/layer"
)

// viewGrace is how long the contract lets a view wait to be opened.
const viewGrace = time.Minute

// views are the flat memory files, by their chains' top layers.
type views struct {
	dir    string
	grace  time.Duration
	byTop  keyed.Table[*view]
	byBase keyed.Table[*workingSet]
}

// view has its layers open only while it is in use or was just handed out, so that the
// space of removed ones returns. In between it keeps its inode, and with that its cached pages.
type view struct {
	size   int64
	needs  *workingSet
	reads  atomic.Int64
	primed sync.Once

	mu     sync.RWMutex
	pieces []layer.Piece
	reader *layer.Reader
	opens  int
	// promised is until when it can be opened even if nobody has it open.
	promised time.Time
	expiry   *time.Timer
}

func (s *views) path(top string) string { return filepath.Join(s.dir, viewPrefix+top) }

func (s *views) Find(top string) string {
	v := s.byTop.Get(top)
	if v == nil {
		return ""
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.reader == nil {
		return ""
	}
	v.promise(s.grace)
	return s.path(top)
}

func (s *views) Make(top string, chain layer.Chain) (string, error) {
	size, err := chain.Size(layer.Memory)
	if err != nil {
		return "", err
	}
	needs := s.byBase.Ensure(filepath.Base(chain[0].Dir), newWorkingSet())
	v := s.byTop.Ensure(top, &view{size: size, needs: needs})

	v.mu.Lock()
	defer v.mu.Unlock()
	if v.reader == nil {
		pieces := chain.Pieces(layer.Memory)
		if v.reader, err = layer.NewReader(pieces); err != nil {
			return "", err
		}
		v.pieces = pieces
	}
	v.promise(s.grace)
	return s.path(top), nil
}

func (s *views) remove(top string) {
	s.byBase.Take(top)
	if v := s.byTop.Take(top); v != nil {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.promise(0)
		v.closeIfIdle()
	}
}

// promise needs the lock.
func (v *view) promise(grace time.Duration) {
	v.promised = time.Now().Add(grace)
	if v.expiry != nil {
		v.expiry.Stop()
	}
	v.expiry = time.AfterFunc(grace, func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		v.closeIfIdle()
	})
}

// closeIfIdle needs the lock.
func (v *view) closeIfIdle() {
	if v.reader != nil && v.opens == 0 && !time.Now().Before(v.promised) {
		_ = v.reader.Close()
		v.reader, v.pieces = nil, nil
	}
}

func (v *view) Size() int64 { return v.size }

func (v *view) Hold() bool {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.reader != nil {
		v.opens++
	}
	return v.reader != nil
}

func (v *view) Release() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.opens--
	v.closeIfIdle()
}

func (v *view) ReadAt(buffer []byte, offset int64) (int, error) {
	if v.reads.Add(1) <= wakingReads {
		v.needs.note(layer.Extent{Offset: offset, Length: int64(len(buffer))})
	}
	return v.read(buffer, offset)
}

// Prime gives up at a failure, which the guest's own read will meet and report.
func (v *view) Prime(store func(data []byte, offset int64) bool) {
	v.primed.Do(func() {
		buffer := make([]byte, 256<<10)
		for _, extent := range v.needs.extents() {
			for offset, end := extent.Offset, min(extent.End(), v.size); offset < end; offset += int64(len(buffer)) {
				data := buffer[:min(int64(len(buffer)), end-offset)]
				if _, err := v.read(data, offset); err != nil || !store(data, offset) {
					return
				}
			}
		}
	})
}

// read is called only while the view is held, which keeps the reader open.
func (v *view) read(buffer []byte, offset int64) (int, error) {
	v.mu.RLock()
	reader := v.reader
	v.mu.RUnlock()
	return reader.ReadAt(buffer, offset)
}

// piecesFrom returns those that end after offset.
func (v *view) piecesFrom(offset int64) []layer.Piece {
	v.mu.RLock()
	defer v.mu.RUnlock()
	return v.pieces[sort.Search(len(v.pieces), func(i int) bool { return v.pieces[i].End() > offset }):]
}

func (v *view) NextData(offset int64) int64 {
	if pieces := v.piecesFrom(offset); len(pieces) > 0 {
		return max(offset, pieces[0].Offset)
	}
	return v.size
}

func (v *view) NextHole(offset int64) int64 {
	for _, piece := range v.piecesFrom(offset) {
		if piece.Offset > offset {
			break
		}
		offset = piece.End()
	}
	return offset
}
