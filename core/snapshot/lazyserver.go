package snapshot

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
)

const lazyFormat = 1

// lazyLayers keeps the lazy layers on record, and answers the memory backend's asks for their pages.
type lazyLayers struct {
	dir       string
	lastAsked atomic.Int64
	byLayer   keyed.Table[*lazyLayer]

	mu       sync.Mutex
	listener *net.UnixListener
}

func lazyLayersBeside(snapshots string) *lazyLayers {
	return &lazyLayers{dir: filepath.Join(filepath.Dir(snapshots), "arriving")}
}

func (s *lazyLayers) recordOf(layer string) string { return filepath.Join(s.dir, layer+".json") }
func (s *lazyLayers) socket() string               { return filepath.Join(s.dir, "socket") }

func (s *lazyLayers) record(a *lazyLayer) error {
	a.Format = lazyFormat
	return errors.Join(os.MkdirAll(s.dir, 0o700), fsutil.Sync(filepath.Dir(s.dir)), fsutil.WriteJSON(s.recordOf(a.Layer), a))
}

func (s *lazyLayers) recorded() (all []*lazyLayer, err error) {
	names, err := fsutil.Names(s.dir)
	for _, name := range names {
		if a, path := new(lazyLayer), filepath.Join(s.dir, name); filepath.Ext(name) == ".json" {
			if err := fsutil.ReadJSON(path, a); a.Format > lazyFormat {
				return nil, fsutil.CheckFormat(path, a.Format, lazyFormat)
			} else if err != nil {
				return nil, err
			}
			all = append(all, a)
		}
	}
	return all, err
}

func (s *lazyLayers) isStuck(layer string) bool {
	a := s.byLayer.Get(layer)
	return a != nil && a.stuck.Load()
}

// drop is for a layer that is whole, or gone.
func (s *lazyLayers) drop(layer string) error {
	if err := fsutil.Remove(s.recordOf(layer)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if a := s.byLayer.Take(layer); a != nil {
		a.end()
	}
	return nil
}

// mark tells the memory backend which of a view's files it must ask for.
func (s *lazyLayers) mark(view *memory.View, layers []string) {
	for _, id := range layers {
		if a := s.byLayer.Get(id); a != nil {
			view.ArrivalSocket, view.Arriving = s.socket(), append(view.Arriving, a.path())
		}
	}
}

func (s *lazyLayers) listen() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listener != nil {
		return nil
	}
	_ = os.Remove(s.socket()) // the last daemon's
	if s.listener, err = fsutil.Listen(s.socket()); err != nil {
		return err
	}
	go func(listener net.Listener) {
		for {
			if conn, err := listener.Accept(); errors.Is(err, net.ErrClosed) {
				return
			} else if err == nil {
				go s.answer(conn)
			} else {
				time.Sleep(quietTime) // out of descriptors
			}
		}
	}(s.listener)
	return nil
}

// listenIfAsked is for a guest that the last daemon started, and that has not learnt yet that its memory is whole.
func (s *lazyLayers) listenIfAsked() error {
	if !fsutil.Exists(s.dir) {
		return nil
	}
	return s.listen()
}

func (s *lazyLayers) close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.listener != nil {
		s.listener.Close()
		_ = os.Remove(s.socket())
	}
}

func (s *lazyLayers) answer(conn net.Conn) {
	defer conn.Close()
	for asks, answers := json.NewDecoder(conn), json.NewEncoder(conn); ; {
		var ask memory.ArrivalAsk
		if asks.Decode(&ask) != nil || answers.Encode(s.serve(ask)) != nil {
			return
		}
	}
}

func (s *lazyLayers) serve(ask memory.ArrivalAsk) memory.ArrivalAnswer {
	s.lastAsked.Store(time.Now().UnixNano())
	var a *lazyLayer
	for _, candidate := range s.byLayer.All() {
		if candidate.path() == ask.Path {
			a = candidate
		}
	}
	if a == nil {
		return memory.ArrivalAnswer{Whole: true}
	}
	download, err := a.open(a.life)
	if err == nil {
		err = download.Fetch(a.life, layer.Extent{Offset: ask.Offset, Length: ask.Length})
	}
	if err == nil {
		return memory.ArrivalAnswer{}
	}
	return memory.ArrivalAnswer{Error: err.Error(), Again: a.life.Err() != nil || errors.Is(err, context.Canceled) || errdefs.ClassOf(err) == errdefs.Unavailable}
}
