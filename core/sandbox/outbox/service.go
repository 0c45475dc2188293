package outbox

import (
	"cmp"
	"context"
	"log/slog"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
)

// Service releases what the guests of one host's sandboxes have queued.
type Service struct {
	m   *sandbox.Manager
	dir string
	// releasing is held through a release.
	releasing keyed.Locks
}

// New keeps a ledger in dir for each sandbox that has released anything.
func New(m *sandbox.Manager, dir string) *Service {
	svc := &Service{m: m, dir: dir}
	m.Register(sandbox.Hooks{
		Removed: func(_ context.Context, s *sandbox.Sandbox) error { return os.RemoveAll(string(svc.LedgerOf(s.ID))) },
		Recovered: func(context.Context) {
			if err := m.SweepDir(dir); err != nil {
				slog.Warn("removing the outboxes of sandboxes that are gone", "error", err)
			}
		},
	})
	return svc
}

// LedgerOf returns the directory of what a sandbox has released.
func (svc *Service) LedgerOf(id string) Ledger { return Ledger(filepath.Join(svc.dir, id)) }

func (svc *Service) queued(ctx context.Context, id string, taken ...string) (items []*wire.OutboxItem, err error) {
	err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
		items, err = v.Guest.Outbox(ctx, taken...)
		return err
	})
	return items, err
}

// List returns the items that a sandbox has released, and then those that its guest has queued.
func (svc *Service) List(ctx context.Context, id string) ([]Item, error) {
	record, err := svc.m.Record(ctx, id)
	var queued []*wire.OutboxItem
	if err == nil && record.State != sandbox.Failed {
		queued, err = svc.queued(ctx, id)
	}
	if err != nil {
		return nil, err
	}
	items, err := svc.LedgerOf(id).List()
	for _, each := range queued {
		if !slices.ContainsFunc(items, func(item Item) bool { return item.Key == each.GetKey() }) {
			items = append(items, ItemOf(each))
		}
	}
	return items, err
}

// ReleaseSpec says what to release.
type ReleaseSpec struct {
	// From is the sandbox whose queue it is, if not the one that sends.
	From string
	// Resend has the keys of released items, to send again in place of the queue.
	Resend []string
}

// Release sends queued items in order, under a sandbox's network policy. One that it has released before is only reported.
func (svc *Service) Release(ctx context.Context, id string, spec ReleaseSpec) (items []Item, err error) {
	from := cmp.Or(spec.From, id)
	s, _, err := svc.m.FindPair(ctx, id, from)
	if err != nil {
		return nil, err
	}
	unlock, err := svc.releasing.Lock(ctx, id)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if items, err = svc.toRelease(ctx, id, from, spec); err != nil || len(items) == 0 {
		return nil, err
	}
	ledger, keys := svc.LedgerOf(id), []string{}
	defer svc.dropLedgerIfGone(s, id)
	for i := 0; i < len(items) && err == nil; i++ {
		if keys = append(keys, items[i].Key); items[i].Outcome != Queued && len(spec.Resend) == 0 {
			continue
		}
		err = svc.m.Visit(ctx, id, func(v sandbox.Visit) error {
			_, authority, err := svc.m.Vault.Open(v.Record.Secrets)
			if err = cmp.Or(err, context.Cause(ctx)); err == nil {
				items[i], err = ledger.Release(ctx, items[i], Sender{Authority: authority.GetCertPem(), Dial: dialThrough(v.Guest)})
			}
			return err
		})
	}
	if err = cmp.Or(err, ledger.Trim()); err == nil {
		_, _ = svc.queued(ctx, from, keys...) // the ledger knows any that stay
	}
	return items, err
}

func (svc *Service) toRelease(ctx context.Context, id, from string, spec ReleaseSpec) (items []Item, err error) {
	if len(spec.Resend) > 0 && spec.From != "" {
		return nil, errdefs.Invalid.Errorf("give only one of from and resend")
	}
	var queued []*wire.OutboxItem
	if len(spec.Resend) == 0 {
		queued, err = svc.queued(ctx, from)
	}
	for _, key := range spec.Resend {
		queued = append(queued, &wire.OutboxItem{Key: key})
	}
	for _, each := range queued {
		item, found, failure := svc.LedgerOf(id).Find(each.GetKey())
		if !found && len(spec.Resend) > 0 {
			failure = cmp.Or(failure, errdefs.NotFound.Errorf("item %.80q not found among those that were released", each.GetKey()))
		} else if !found {
			item = ItemOf(each)
		}
		if err = cmp.Or(err, failure); !slices.ContainsFunc(items, func(other Item) bool { return other.Key == item.Key }) {
			items = append(items, item)
		}
	}
	return items, err
}

// dropLedgerIfGone erases what a release wrote while its sandbox was being killed.
func (svc *Service) dropLedgerIfGone(s *sandbox.Sandbox, id string) {
	if s.WasKilled() {
		_ = os.RemoveAll(string(svc.LedgerOf(id))) // or the next start-up does
	}
}

func dialThrough(client *guest.Client) func(context.Context, string) (net.Conn, error) {
	return func(ctx context.Context, address string) (net.Conn, error) {
		tunnel, err := client.DialOutside(ctx, address)
		if err != nil {
			return nil, err
		}
		return tunnel.Conn(), nil
	}
}
