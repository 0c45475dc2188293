package transfer

import (
	"context"
	"encoding/json"
	"sync/atomic"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// Format is the newest version of the root, and of the indexes and chunks below it.
const Format = 1

// Root describes a snapshot in a store.
type Root struct {
	Format   int                   `json:"format"`
	Manifest json.RawMessage       `json:"manifest"`
	State    File                  `json:"state"`
	Layers   []map[layer.Part]File `json:"layers"`
	Blobs    map[image.Digest]File `json:"blobs"`
}

// File is one of a snapshot's.
type File struct {
	// SHA256 is a layer's own hash of the part, or that of a whole file.
	SHA256 string          `json:"sha256"`
	Index  objstore.Object `json:"index"`
}

// Progress counts a transfer while it runs.
type Progress struct {
	// Total and Done are bytes of files, and Moved those that have crossed the network.
	Total, Done, Moved atomic.Int64
}

// Link is one transfer's way to a store.
type Link struct {
	Store    *objstore.Store
	Cache    *Cache
	Progress *Progress
	// Verify reads back what the store has, and sends again what is missing or damaged.
	Verify bool
	// collection is the id of the store's last one, if it has had any.
	collection string
}

func (l Link) get(ctx context.Context, o objstore.Object) ([]byte, error) {
	data, err := l.Store.Get(ctx, o)
	l.Progress.Moved.Add(int64(len(data)))
	return data, err
}

// Root fetches one.
func (l Link) Root(ctx context.Context, o objstore.Object) (*Root, error) {
	data, err := l.get(ctx, o)
	if err != nil {
		return nil, err
	}
	return parseRoot(data)
}

func parseRoot(data []byte) (*Root, error) {
	root := &Root{}
	if err := json.Unmarshal(data, root); root.Format > Format {
		return nil, fsutil.CheckFormat("the stored snapshot", root.Format, Format)
	} else if err != nil || root.Format != Format || len(root.Layers) == 0 {
		return nil, errdefs.Invalid.Errorf("what the store has under that name is not a snapshot")
	}
	return root, nil
}

// Index fetches a file's.
func (l Link) Index(ctx context.Context, file File) (*Index, error) {
	packed, err := l.get(ctx, file.Index)
	if err != nil {
		return nil, err
	}
	return decodeIndex(packed)
}
