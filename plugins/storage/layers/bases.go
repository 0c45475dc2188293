package layers

import (
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/plugins/storage/internal/cowdisk"
)

// bases lets all disks on one chain share its resolved pieces and open files.
type bases struct {
	open func(ids []string) (layer.Chain, error)
	// synced has the ids of the layers whose disk file is durable, though they were not persisted.
	synced sync.Map

	mu    sync.Mutex
	inUse map[string]*base
}

// base is the disk content of a chain. An empty chain's is zeros.
type base struct {
	*layer.Reader
	owner *bases
	key   string
	chain layer.Chain
	users int
}

// acquire needs a Close for each call.
func (s *bases) acquire(ids []string) (cowdisk.Base, error) {
	chain, err := s.open(ids)
	if err != nil {
		return nil, err
	}
	key := strings.Join(ids, "/")
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inUse[key] == nil {
		reader, err := layer.NewReader(chain.Pieces(layer.Disk))
		if err != nil {
			return nil, err
		}
		s.inUse[key] = &base{Reader: reader, owner: s, key: key, chain: chain}
	}
	s.inUse[key].users++
	return s.inUse[key], nil
}

func (b *base) Close() error {
	b.owner.mu.Lock()
	b.users--
	last := b.users == 0
	if last {
		delete(b.owner.inUse, b.key)
	}
	b.owner.mu.Unlock()
	if !last {
		return nil
	}
	return b.Reader.Close()
}

// Sync is for a fork's layers, which core does not persist.
func (b *base) Sync() error {
	for _, l := range b.chain {
		id := filepath.Base(l.Dir)
		if _, synced := b.owner.synced.Load(id); synced || l.Persisted() || len(l.Parts[layer.Disk].Extents) == 0 {
			continue
		}
		if err := fsutil.Sync(l.Path(layer.Disk)); err == nil {
			b.owner.synced.Store(id, true)
		} else if !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}
