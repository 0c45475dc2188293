package sandbox

import (
	"cmp"
	"context"
	"net"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/outbox"
)

func (m *Manager) ledgerOf(id string) outbox.Ledger {
	return outbox.Ledger(filepath.Join(m.parts.OutboxDir, id))
}

func (m *Manager) queued(ctx context.Context, id string, taken ...string) (items []*wire.OutboxItem, err error) {
	err = m.visit(ctx, id, func(client *guest.Client, _ Record) error {
		items, err = client.Outbox(ctx, taken...)
		return err
	})
	return items, err
}

// Outbox lists the items that a sandbox has released, and then those that its guest has queued.
func (m *Manager) Outbox(ctx context.Context, id string) ([]outbox.Item, error) {
	status, err := m.Get(ctx, id)
	var queued []*wire.OutboxItem
	if err == nil && status.State != Failed {
		queued, err = m.queued(ctx, id)
	}
	if err != nil {
		return nil, err
	}
	items, err := m.ledgerOf(id).List()
	for _, each := range queued {
		if !slices.ContainsFunc(items, func(item outbox.Item) bool { return item.Key == each.GetKey() }) {
			items = append(items, outbox.ItemOf(each))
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
func (m *Manager) Release(ctx context.Context, id string, spec ReleaseSpec) (items []outbox.Item, err error) {
	from := cmp.Or(spec.From, id)
	s, _, err := m.findPair(ctx, id, from)
	if err != nil {
		return nil, err
	}
	select {
	case s.releasing <- struct{}{}:
		defer func() { <-s.releasing }()
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
	if items, err = m.toRelease(ctx, id, from, spec); err != nil || len(items) == 0 {
		return nil, err
	}
	ledger, keys := m.ledgerOf(id), []string{}
	defer m.dropLedgerIfGone(s, id)
	for i := 0; i < len(items) && err == nil; i++ {
		if keys = append(keys, items[i].Key); items[i].Outcome != outbox.Queued && len(spec.Resend) == 0 {
			continue
		}
		err = m.visit(ctx, id, func(client *guest.Client, record Record) error {
			_, authority, err := m.parts.Vault.Open(record.Secrets)
			if err = cmp.Or(err, context.Cause(ctx)); err == nil {
				items[i], err = ledger.Release(ctx, items[i], outbox.Sender{Authority: authority.GetCertPem(), Dial: dialThrough(client)})
			}
			return err
		})
	}
	if err = cmp.Or(err, ledger.Trim()); err == nil {
		_, _ = m.queued(ctx, from, keys...) // the ledger knows any that stay
	}
	return items, err
}

func (m *Manager) toRelease(ctx context.Context, id, from string, spec ReleaseSpec) (items []outbox.Item, err error) {
	if len(spec.Resend) > 0 && spec.From != "" {
		return nil, errdefs.Invalid.Errorf("give only one of from and resend")
	}
	var queued []*wire.OutboxItem
	if len(spec.Resend) == 0 {
		queued, err = m.queued(ctx, from)
	}
	for _, key := range spec.Resend {
		queued = append(queued, &wire.OutboxItem{Key: key})
	}
	for _, each := range queued {
		item, found, failure := m.ledgerOf(id).Find(each.GetKey())
		if !found && len(spec.Resend) > 0 {
			failure = cmp.Or(failure, errdefs.NotFound.Errorf("item %.80q not found among those that were released", each.GetKey()))
		} else if !found {
			item = outbox.ItemOf(each)
		}
		if err = cmp.Or(err, failure); !slices.ContainsFunc(items, func(other outbox.Item) bool { return other.Key == item.Key }) {
			items = append(items, item)
		}
	}
	return items, err
}

// dropLedgerIfGone erases what a release wrote while its sandbox was being killed.
func (m *Manager) dropLedgerIfGone(s *sandbox, id string) {
	if s.wasKilled() {
		_ = os.RemoveAll(string(m.ledgerOf(id))) // or the next start-up does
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
