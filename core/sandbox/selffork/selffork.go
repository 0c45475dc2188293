// Package selffork lets a guest fork its own sandbox, and wait for the results of those children.
package selffork

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
)

const maxErrorBytes = 4 << 10

// Service answers the guests of one host's sandboxes.
type Service struct {
	// InTransit reports whether a child that is not here is on its way, and worth waiting for.
	InTransit func(parent, id string) bool

	m *sandbox.Manager
	// recovered is closed once all the relatives of a sandbox can be found.
	recovered chan struct{}
	members   sandbox.Attachment[member]
	// forking is held for a sandbox through each of its forks.
	forking keyed.Locks
}

// member is the state of a sandbox that may fork itself, or was forked from inside.
type member struct {
	// settled ends once it has given its result, has failed or was killed.
	settled context.Context
	settle  context.CancelFunc
	// guest is the one whose requests are being served, until stopServing is called. The record's lock guards both.
	guest       *guest.Client
	stopServing func()
}

// New returns a service that listens to every guest with a self_fork_limit.
func New(m *sandbox.Manager) *Service {
	svc := &Service{InTransit: func(string, string) bool { return false }, m: m, recovered: make(chan struct{})}
	svc.members.New = func(*sandbox.Sandbox) *member {
		own := &member{stopServing: func() {}}
		own.settled, own.settle = context.WithCancel(context.Background())
		return own
	}
	m.Register(sandbox.Hooks{
		Changed: svc.changed, Removed: svc.removed, Recovered: svc.killOrphans,
		Forking: func(source *sandbox.Sandbox, child *sandbox.Record) {
			child.Family.Limit = source.Record().Family.Limit
		},
	})
	return svc
}

// changed listens to the guest that is on record, and no other.
func (svc *Service) changed(s *sandbox.Sandbox, _ sandbox.Record) {
	record := s.Record()
	if record.Family.Limit == 0 {
		return
	}
	own := svc.members.Of(s)
	if record.Family.Result != nil || record.State == sandbox.Failed {
		own.settle()
	}
	if s.Guest() == own.guest {
		return
	}
	if own.stopServing(); s.Guest() != nil {
		var ctx context.Context
		ctx, own.stopServing = context.WithCancel(s.AsOwner(s.Life()))
		go svc.serve(ctx, s, s.Guest())
	}
	own.guest = s.Guest()
}

// removed kills the children with their parent.
func (svc *Service) removed(ctx context.Context, s *sandbox.Sandbox) error {
	if s.Record().Family.Limit == 0 || !s.WasKilled() {
		return nil
	}
	svc.members.Of(s).settle()
	return svc.m.KillAll(ctx, svc.childrenOf(s.ID, anyAsk))
}

// killOrphans is for the children of a parent whose kill the last daemon did not see through.
func (svc *Service) killOrphans(ctx context.Context) {
	defer close(svc.recovered)
	var orphans []string
	for _, s := range svc.m.All() {
		// The parent of one that was offered to other hosts may be on its way here.
		if record := s.Record(); record.Family.Head != "" && record.Ownership == "" && !svc.m.Has(record.ForkedFrom) {
			orphans = append(orphans, s.ID)
		}
	}
	if err := svc.m.KillAll(ctx, orphans); err != nil {
		slog.Warn("killing the children of sandboxes that are gone", "error", err)
	}
}

func anyAsk(uint64) bool { return true }

// childrenOf returns those that a guest asked for in the chosen requests, in the order of their indexes.
func (svc *Service) childrenOf(id string, chosen func(ask uint64) bool) (ids []string) {
	children := slices.DeleteFunc(svc.m.Select(sandbox.Query{}), func(child sandbox.Status) bool { return !child.IsChildOf(id) || !chosen(child.Family.Ask) })
	slices.SortFunc(children, func(a, b sandbox.Status) int { return cmp.Compare(a.Family.Index, b.Family.Index) })
	for _, child := range children {
		ids = append(ids, child.ID)
	}
	return ids
}

// fork answers the parent, and each child, whose guest has the same ask. It is safe to repeat.
func (svc *Service) fork(ctx context.Context, s *sandbox.Sandbox, ask uint64, count int) (*wire.Answer, error) {
	record := s.Record()
	if record.Family.Ask == ask {
		return &wire.Answer{Index: uint32(record.Family.Index)}, nil
	}
	unlock, err := svc.forking.Lock(ctx, s.ID)
	if err != nil {
		return nil, err
	}
	defer unlock()
	thisAsk := func(other uint64) bool { return other == ask }
	if earlier := svc.childrenOf(s.ID, thisAsk); len(earlier) > 0 {
		return &wire.Answer{Children: earlier}, nil
	}
	head := cmp.Or(record.Family.Head, s.ID)
	if err := svc.charge(ctx, head, count); err != nil {
		return nil, err
	}
	request := sandbox.Request{Count: count, Pinned: record.Pinned, Family: &sandbox.Family{Limit: record.Family.Limit, Head: head, Ask: ask}}
	request.IdlePause, request.Preemptible = new(time.Duration), new(false) // a child that only computes would look idle
	if _, err := svc.m.Fork(ctx, s.ID, request); err != nil {
		return nil, errors.Join(err, svc.charge(context.WithoutCancel(ctx), head, -count))
	} else if s.WasKilled() {
		return nil, errors.Join(context.Cause(s.Life()), svc.m.KillAll(ctx, svc.childrenOf(s.ID, anyAsk)))
	}
	return &wire.Answer{Children: svc.childrenOf(s.ID, thisAsk)}, nil
}

// charge comes before the fork, so a crash can waste part of the limit but never pass it.
func (svc *Service) charge(ctx context.Context, head string, count int) error {
	s, err := svc.m.Find(ctx, head)
	if err != nil {
		return err
	}
	return s.Edit(ctx, func(record *sandbox.Record) error {
		if record.Family.Used+count > record.Family.Limit {
			return errdefs.OverQuota.Errorf("self_fork_limit is %d, and this sandbox's family has used %d of it, which leaves no room for %d more",
				record.Family.Limit, record.Family.Used, count)
		}
		record.Family.Used += count
		return nil
	})
}
