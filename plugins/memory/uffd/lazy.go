package uffd

import (
	"context"
	"encoding/json"
	"errors"
	"net"
	"sort"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
)

// askAgainAfter is for a daemon or a store that is away. The guest waits meanwhile.
const askAgainAfter = 200 * time.Millisecond

// lazyLayers asks the daemon for the pages that it may not have fetched yet. It belongs to one pager.
type lazyLayers struct {
	held    context.Context
	view    *view
	pending map[string]bool

	conn    net.Conn
	answers *json.Decoder
	unwatch func() bool
}

func newLazyLayers(held context.Context, v *view) *lazyLayers {
	a := &lazyLayers{held: held, view: v, pending: map[string]bool{}}
	for _, path := range v.lazyFiles {
		a.pending[path] = true
	}
	return a
}

// await returns once the pages can be read from the view.
func (a *lazyLayers) await(pages span) error {
	if len(a.pending) == 0 {
		return nil
	}
	wanted, pieces := layer.Extent{Offset: pages.first * pageSize, Length: pages.bytes()}, a.view.pieces
	first := sort.Search(len(pieces), func(i int) bool { return pieces[i].End() > wanted.Offset })
	for _, piece := range pieces[first:] {
		if piece.Offset >= wanted.End() {
			break
		} else if from := max(piece.Offset, wanted.Offset); a.pending[piece.Path] {
			if err := a.insist(memory.ArrivalAsk{Path: piece.Path, Offset: from, Length: min(piece.End(), wanted.End()) - from}); err != nil {
				return err
			}
		}
	}
	return nil
}

func (a *lazyLayers) insist(ask memory.ArrivalAsk) error {
	for {
		switch answer, err := a.exchange(ask); {
		case err != nil:
			a.close()
		case answer.Whole:
			if delete(a.pending, ask.Path); len(a.pending) == 0 {
				a.close()
			}
			return nil
		case answer.Error == "":
			return nil
		case !answer.Again:
			return errors.New(answer.Error)
		}
		if err := ctxutil.Sleep(a.held, askAgainAfter); err != nil {
			return err
		}
	}
}

func (a *lazyLayers) exchange(ask memory.ArrivalAsk) (answer memory.ArrivalAnswer, err error) {
	if a.conn == nil {
		conn, err := fsutil.DialUnix(a.held, a.view.fetchSocket)
		if err != nil {
			return answer, err
		}
		a.conn, a.answers, a.unwatch = conn, json.NewDecoder(conn), context.AfterFunc(a.held, func() { conn.Close() })
	}
	if err = json.NewEncoder(a.conn).Encode(ask); err == nil {
		err = a.answers.Decode(&answer)
	}
	return answer, err
}

func (a *lazyLayers) close() {
	if a.conn != nil {
		a.unwatch()
		a.conn.Close()
		a.conn = nil
	}
}
