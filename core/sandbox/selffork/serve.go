package selffork

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
)

const (
	// askInterval keeps a guest that asks without end from making the host spin.
	askInterval = 10 * time.Millisecond
	// guestRetry follows a failed call to the guest, and storeRetry a result that could not be stored.
	guestRetry, storeRetry = time.Second, 10 * time.Second
)

// serve has one goroutine for each open ask. The guest keeps an ask until it is answered, so the next daemon finds it again.
func (svc *Service) serve(ctx context.Context, s *sandbox.Sandbox, client *guest.Client) {
	select {
	case <-svc.recovered:
	case <-ctx.Done():
	}
	_ = s.LockRecord(ctx, func(*sandbox.Editor) error { return nil }) // until a new sandbox can be found
	var known []uint64
	open, slots := map[uint64]context.CancelFunc{}, make(chan struct{}, 2*wire.MaxAsks)
	for ; ctx.Err() == nil; _ = ctxutil.Sleep(ctx, askInterval) {
		asks, err := client.AwaitAsks(ctx, known)
		if errors.Is(err, errdefs.Unsupported) {
			return
		} else if err != nil {
			_ = ctxutil.Sleep(ctx, guestRetry)
			continue
		}
		known = nil
		for _, ask := range asks {
			if known = append(known, ask.GetId()); open[ask.GetId()] == nil {
				asking, cancel := context.WithCancel(ctx)
				open[ask.GetId()] = cancel
				slots <- struct{}{}
				go func() {
					defer func() { <-slots }()
					svc.answer(asking, s, client, ask)
				}()
			}
		}
		for id, cancel := range open {
			if !slices.Contains(known, id) {
				cancel()
				delete(open, id)
			}
		}
	}
}

// answer gives none if ctx ends: the guest has given up, or its next instance will ask again.
func (svc *Service) answer(ctx context.Context, s *sandbox.Sandbox, client *guest.Client, ask *wire.Ask) {
	answer, err := &wire.Answer{}, errdefs.Unsupported.Errorf("this daemon does not know the request")
	var spent []string
	switch kind := ask.GetKind().(type) {
	case *wire.Ask_Fork:
		answer, err = svc.fork(ctx, s, ask.GetId(), int(kind.Fork))
	case *wire.Ask_Wait:
		answer, spent, err = svc.awaitChildren(ctx, s.ID, kind.Wait)
	case *wire.Ask_Exit:
		for err = keepResult(ctx, s, kind.Exit); err != nil && ctx.Err() == nil; err = keepResult(ctx, s, kind.Exit) {
			_ = ctxutil.Sleep(ctx, storeRetry) // its parent would wait for ever
		}
	}
	if err != nil {
		answer = &wire.Answer{Error: strings.ToValidUTF8(err.Error(), "")}
	}
	// The answer itself ends ctx.
	for answer.Ask = ask.GetId(); ctx.Err() == nil; _ = ctxutil.Sleep(ctx, guestRetry) {
		if client.Answer(context.WithoutCancel(ctx), answer) == nil {
			if err := svc.m.KillAll(ctx, spent); err != nil {
				slog.Warn("killing the children that a guest has waited for", "sandbox", s.ID, "error", err)
			}
			return
		}
	}
}
