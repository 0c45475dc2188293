package ws

import (
	"context"
	"sync"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/screen"
	"github.com/forkd/forkd/bridge/internal/wsconn"
	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	frameInterval = 20 * time.Millisecond
	screensEach   = 16
)

// Screens bounds each caller's emulators: they are few, and share one CPU. The zero value is ready.
type Screens struct{ byCaller sync.Map }

type allowance struct {
	open    chan struct{}
	drawing sync.Mutex
}

// viewer sends a client frames in place of a terminal's output: the next when something has changed and the last was acknowledged.
type viewer struct {
	screen    *screen.Screen
	allowance *allowance
	// replayed is the offset up to which the output was written before the client came.
	replayed       uint64
	changed, acked chan struct{}
}

func (s *Screens) open(caller string, size api.Window, replayed uint64, answer func([]byte)) (v *viewer, err error) {
	found, _ := s.byCaller.LoadOrStore(caller, &allowance{open: make(chan struct{}, screensEach)})
	v = &viewer{allowance: found.(*allowance), replayed: replayed, changed: make(chan struct{}, 1), acked: make(chan struct{}, 1)}
	if !notify(v.allowance.open) {
		return nil, errdefs.OverQuota.Errorf("you have %d screens open, which is the most: close one", screensEach)
	}
	if v.screen, err = screen.New(size, answer); err != nil {
		<-v.allowance.open
		return nil, err
	}
	notify(v.changed)
	return v, nil
}

func (v *viewer) close() {
	v.screen.Close()
	<-v.allowance.open
}

func notify(channel chan struct{}) (sent bool) {
	select {
	case channel <- struct{}{}:
		return true
	default:
		return false
	}
}

func (v *viewer) draw(ctx context.Context, offset uint64, output []byte) error {
	if offset >= v.replayed {
		v.screen.StartAnswering()
	}
	v.allowance.drawing.Lock()
	defer v.allowance.drawing.Unlock()
	defer notify(v.changed)
	return v.screen.Write(ctx, output)
}

func (v *viewer) sendFrame(conn *wsconn.Conn) error {
	return conn.SendJSON(api.StreamReply{Type: api.MessageScreen, Screen: v.screen.Frame()})
}

func (v *viewer) sendFrames(ctx context.Context, conn *wsconn.Conn) error {
	await := func(channel chan struct{}) error {
		select {
		case <-channel:
			return nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	for {
		if err := await(v.changed); err != nil {
			return err
		} else if err := v.sendFrame(conn); err != nil {
			return err
		} else if err := await(v.acked); err != nil {
			return err
		}
		_ = ctxutil.Sleep(ctx, frameInterval)
	}
}
