package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant/event"
)

// transfersAtOnce bounds the sandboxes that are being stored, received or drained.
const transfersAtOnce = 4

// kept is the record of a sandbox that has been stored at least once. It stays until the sandbox is killed.
type kept struct {
	// Node is the key of its owner.
	Node string `json:"node"`
	// Asleep means that Parcel is its present state, and that any node may change Node.
	Asleep bool            `json:"asleep"`
	Parcel objstore.Object `json:"parcel,omitzero"`
	// Turn rises with each claim, so that an offer that was delayed on its way fails its swap.
	Turn     uint64            `json:"turn"`
	Sandbox  sandbox.Record    `json:"sandbox"`
	Platform snapshot.Platform `json:"platform"`
}

// family names those that go to one node together.
func family(record sandbox.Record) string { return cmp.Or(record.Family.Head, record.ID) }

// enrol gives the cluster a record of a sandbox that is this node's alone.
func (c *Cluster) enrol(ctx context.Context, record sandbox.Record) error {
	if err := c.requireTouch("storing a sandbox"); err != nil {
		return err
	}
	_, err := c.kept.Change(ctx, record.ID, func(current *kept) (*kept, error) {
		return cmp.Or(current, &kept{Node: c.member.Key, Sandbox: briefOf(record), Platform: c.Snapshots.Platform()}), nil
	})
	return err
}

// KeepsChild asks nobody, since a guest names the ids.
func (c *Cluster) KeepsChild(parent, id string) bool {
	record := c.kept.Cached(id)
	return record != nil && record.Asleep && record.Sandbox.Family.Head != "" && record.Sandbox.ForkedFrom == parent
}

func (c *Cluster) unkeep(ctx context.Context, id string, chosen func(*kept) bool) error {
	_, err := c.kept.Change(ctx, id, func(current *kept) (*kept, error) {
		if current != nil && chosen(current) {
			return nil, nil
		}
		return current, nil
	})
	return err
}

// heirOf returns the node that is to have a sandbox that must leave its own, or nil.
func (c *Cluster) heirOf(record sandbox.Record, made snapshot.Platform, leaving string) *Node {
	return c.elect(family(record), func(n *Node) bool { return n.Key != leaving && n.takesWork() && n.Platform.Restores(made) })
}

// handOver is safe whatever has become of the old owner, since that claims before it wakes anything. It returns the record as it is then.
func (c *Cluster) handOver(ctx context.Context, id, from string, heir *Node) (*kept, error) {
	return c.kept.Change(ctx, id, func(current *kept) (*kept, error) {
		if current == nil || current.Node != from || !current.Asleep {
			return current, nil
		}
		next := *current
		next.Node = heir.Key
		return &next, nil
	})
}

// receive sees to a record that names this node, for a sandbox that is not here: it was handed over, or killed.
func (c *Cluster) receive(ctx context.Context, id string) error {
	unlock, err := c.receiptTurns.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	if c.Sandboxes.Has(id) {
		return nil
	} else if err := c.requireTouch("a stored sandbox"); err != nil {
		return err
	}
	// Read anew: the copy may be from before the claim of a kill.
	record, err := c.kept.Get(ctx, id)
	if err != nil || record == nil || record.Node != c.member.Key {
		return err
	} else if !record.Asleep {
		return c.unkeep(ctx, id, func(now *kept) bool { return now.Node == c.member.Key && !now.Asleep })
	}
	store, err := c.openStore(id)
	if err != nil {
		return err
	}
	encoded, err := store.Get(ctx, record.Parcel)
	if err != nil {
		return err
	}
	var bundle Bundle
	if err := json.Unmarshal(encoded, &bundle); bundle.Format <= bundleFormat && (err != nil || bundle.Record.ID != id) {
		return errdefs.Invalid.Errorf("what the store has for sandbox %s is not that sandbox", id)
	}
	return c.unbundle(bundle)
}

func (c *Cluster) askKeeper() {
	select {
	case c.keeping <- struct{}{}:
	default:
	}
}

func (c *Cluster) noteKept(id string) {
	if record := c.kept.Cached(id); c.started.Load() && (record != nil && record.Node == c.member.Key) != c.Sandboxes.Has(id) {
		c.askKeeper()
	}
}

// followOwn asks the keeper at each pause and each kill.
func (c *Cluster) followOwn() {
	for c.lifetime.Err() == nil {
		events, cancel := c.Events.Subscribe("")
		for open := true; open; {
			var change event.Event
			select {
			case change, open = <-events:
			case <-c.lifetime.Done():
				open = false
			}
			record, _ := change.Subject.(sandbox.Record)
			if (record.State == sandbox.Paused && record.Ownership == "") || (change.Change == event.Removed && c.kept.Cached(record.ID) != nil) {
				c.askKeeper()
			}
		}
		cancel()
	}
}

// keepStored brings this node and the records into line.
func (c *Cluster) keepStored(ctx context.Context) {
	var group errgroup.Group
	group.SetLimit(transfersAtOnce)
	do := func(what, id string, work func(context.Context, string) error) {
		group.Go(func() error {
			if err := work(ctx, id); !errors.Is(err, errdefs.NotFound) && !errors.Is(err, ErrMoved) {
				warnOf(ctx, what, err, "sandbox", id)
			}
			return nil
		})
	}
	for _, own := range c.Sandboxes.Select(sandbox.Query{}) {
		switch record := c.kept.Cached(own.ID); {
		case own.Ownership != "" && (record == nil || record.Node != c.member.Key):
			do("dropping a sandbox that has moved", own.ID, c.recheck)
		case own.State == sandbox.Paused && !isPinned(own.Record) && (own.Ownership != sandbox.Stored || !record.Asleep):
			do("storing a paused sandbox", own.ID, c.store)
		case record == nil && ownerOf(own.ID, nil) != c.member.Key: // it was forgotten while this node was lost
			do("making a sandbox known again", own.ID, func(ctx context.Context, _ string) error { return c.enrol(ctx, own.Record) })
		}
	}
	for id, record := range c.kept.All() {
		switch owner := c.nodes.Cached(record.Node); {
		case record.Node == c.member.Key && !c.Sandboxes.Has(id):
			do("receiving a sandbox", id, c.receive)
		case record.Node == c.member.Key || owner.isThere() || (owner != nil && !record.Asleep):
		default:
			if heir := c.heirOf(record.Sandbox, record.Platform, record.Node); heir != nil && c.IsSelf(heir) {
				do("taking over a sandbox", id, func(ctx context.Context, id string) error { return c.inherit(ctx, id, record, heir) })
			}
		}
	}
	_ = group.Wait()
}

// inherit is for a record whose node is lost, or forgotten.
func (c *Cluster) inherit(ctx context.Context, id string, record *kept, heir *Node) error {
	owner, err := c.nodes.Get(ctx, record.Node)
	if err != nil || owner.isThere() {
		return err
	} else if !record.Asleep && owner == nil {
		return c.unkeep(ctx, id, func(now *kept) bool { return now.Node == record.Node && !now.Asleep })
	} else if _, err := c.handOver(ctx, id, record.Node, heir); err != nil {
		return err
	}
	return c.receive(ctx, id)
}
