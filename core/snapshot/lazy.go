package snapshot

import (
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

const (
	// What guests wait for has the network to itself, until none has asked for quietTime, or for at most longestYield.
	quietTime, longestYield = 3 * time.Second, time.Minute
	refetchDelay            = 10 * time.Second
)

// lazyLayer is a layer in use whose memory is still being fetched. Its exported fields are on disk.
type lazyLayer struct {
	Format int           `json:"format"`
	Layer  string        `json:"layer"`
	From   Transfer      `json:"from"`
	File   transfer.File `json:"file"`

	dir string
	// life ends when it is whole, or its layer is removed.
	life context.Context
	end  context.CancelFunc
	// filling is held through an attempt to fetch the rest, and stuck is set while those fail.
	filling chan struct{}
	stuck   atomic.Bool

	mu       sync.Mutex
	link     transfer.Link
	index    *transfer.Index
	download *transfer.Download
}

func (a *lazyLayer) path() string { return filepath.Join(a.dir, string(layer.Memory)) }

func (a *lazyLayer) open(ctx context.Context) (_ *transfer.Download, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.index == nil {
		a.index, err = a.link.Index(ctx, a.File)
	}
	if err == nil && a.download == nil {
		if err = a.life.Err(); err == nil {
			if a.download, err = a.link.Begin(a.index, a.path()); err == nil {
				context.AfterFunc(a.life, a.download.Close)
			}
		}
	}
	return a.download, err
}

func (s *lazyLayers) fillInTime(a *lazyLayer) {
	for began := time.Now(); ctxutil.Sleep(a.life, quietTime) == nil; {
		if time.Since(time.Unix(0, s.lastAsked.Load())) >= quietTime || time.Since(began) >= longestYield {
			break
		}
	}
	for a.life.Err() == nil {
		if err := s.fill(a.life, a); a.life.Err() == nil {
			slog.Warn("fetching the rest of a snapshot's memory", "layer", a.Layer, "error", err)
			_ = ctxutil.Sleep(a.life, refetchDelay)
		}
	}
}

// fill returns nil once the layer is whole.
func (s *lazyLayers) fill(ctx context.Context, a *lazyLayer) (err error) {
	select {
	case a.filling <- struct{}{}:
		defer func() { <-a.filling }()
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	if s.byLayer.Get(a.Layer) != a {
		return nil
	}
	defer func() { a.stuck.Store(err != nil && ctx.Err() == nil) }()
	download, err := a.open(ctx)
	if err == nil {
		err = download.Finish(ctx)
	}
	if err != nil {
		return fmt.Errorf("part of the snapshot's memory has not arrived: %w", err)
	}
	l, err := layer.Open(a.dir)
	if err != nil {
		return err
	}
	sum, err := l.Hash(layer.Memory)
	if err := (&wanted{File: a.File, index: a.index}).check(a.link, sum, a.File.SHA256, err); err != nil {
		return err
	}
	return s.drop(a.Layer)
}

// await returns once all of some referenced layers is here.
func (s *lazyLayers) await(ctx context.Context, layers []string) error {
	for _, id := range layers {
		if a := s.byLayer.Get(id); a != nil {
			if err := s.fill(ctx, a); err != nil {
				return err
			}
		}
	}
	return nil
}
