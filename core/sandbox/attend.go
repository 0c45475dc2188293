package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// askInterval keeps a guest that asks without end from making the host spin.
const askInterval = 10 * time.Millisecond

// followAsks listens to the instance that is on record, and no other. It needs change.
func (m *Manager) followAsks(s *sandbox, record Record, inst *vm.Instance) {
	if _, old := s.current(); inst == old {
		return
	}
	if s.stopAttending(); inst != nil && record.Family.Limit > 0 {
		var ctx context.Context
		ctx, s.stopAttending = context.WithCancel(tenant.As(s.life, record.Tenant))
		go m.attend(ctx, s, inst.Guest)
	}
}

// attend has one goroutine for each open ask. The guest keeps an ask until it is answered, so the next daemon finds it again.
func (m *Manager) attend(ctx context.Context, s *sandbox, client *guest.Client) {
	select { // until all its relatives can be found
	case <-m.recovered:
	case <-ctx.Done():
	}
	s.change.Lock()
	record, _ := s.current()
	s.change.Unlock()
	var known []uint64
	open, turns := map[uint64]context.CancelFunc{}, make(chan struct{}, 2*wire.MaxAsks)
	for ; ctx.Err() == nil; time.Sleep(askInterval) {
		asks, err := client.AwaitAsks(ctx, known)
		if errors.Is(err, errdefs.Unsupported) {
			return
		} else if err != nil {
			time.Sleep(100 * askInterval)
			continue
		}
		known = nil
		for _, ask := range asks {
			if known = append(known, ask.GetId()); open[ask.GetId()] == nil {
				asking, cancel := context.WithCancel(ctx)
				open[ask.GetId()] = cancel
				turns <- struct{}{}
				go func() {
					defer func() { <-turns }()
					m.answer(asking, s, record.ID, client, ask)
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
func (m *Manager) answer(ctx context.Context, s *sandbox, id string, client *guest.Client, ask *wire.Ask) {
	answer, err := &wire.Answer{}, errdefs.Unsupported.Errorf("this daemon does not know the request")
	var spent []Record
	switch kind := ask.GetKind().(type) {
	case *wire.Ask_Fork:
		answer, err = m.forkFromInside(ctx, s, ask.GetId(), int(kind.Fork))
	case *wire.Ask_Wait:
		answer, spent, err = m.awaitChildren(ctx, id, kind.Wait)
	case *wire.Ask_Exit:
		for err = m.keepResult(ctx, id, kind.Exit); err != nil && ctx.Err() == nil; err = m.keepResult(ctx, id, kind.Exit) {
			time.Sleep(retryDelay) // its parent would wait for ever
		}
	}
	if err != nil {
		answer = &wire.Answer{Error: strings.ToValidUTF8(err.Error(), "")}
	}
	// The answer itself ends ctx.
	for answer.Ask = ask.GetId(); ctx.Err() == nil; time.Sleep(100 * askInterval) {
		if client.Answer(context.WithoutCancel(ctx), answer) == nil {
			if err := m.killAll(ctx, spent); err != nil {
				slog.Warn("killing the children that a guest has waited for", "sandbox", id, "error", err)
			}
			return
		}
	}
}
