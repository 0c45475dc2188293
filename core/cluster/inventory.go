package cluster

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

// maxRosterBytes is well within what etcd takes for one object.
const maxRosterBytes = 768 << 10

// roster lists a node's sandboxes, for when it cannot be asked. It is written once a second at most, however many have changed.
type roster struct {
	Sandboxes []sandbox.Record `json:"sandboxes"`
	// Killed are those that were killed while the node was lost.
	Killed []string `json:"killed,omitempty"`
}

// inventory answers for the other nodes' sandboxes, by asking those nodes or from their rosters. It writes this node's roster.
type inventory struct {
	*membership.Local
	members *membership.Members
	peers   *peer.Endpoint
	stored  *kube.Table[migration.Record]
	rosters *kube.Table[roster]
	// rewrites is how many more times the roster is to be written, changed or not.
	rewrites atomic.Int32

	mu      sync.Mutex
	written []sandbox.Record
}

func (v *inventory) summaries() []sandbox.Record {
	summaries := []sandbox.Record{}
	for _, s := range v.Sandboxes.All() {
		summaries = append(summaries, migration.Summary(s.Record()))
	}
	slices.SortFunc(summaries, func(a, b sandbox.Record) int { return cmp.Compare(a.ID, b.ID) })
	return summaries
}

func (v *inventory) write(ctx context.Context) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	summaries, rewrites := v.summaries(), v.rewrites.Load()
	if rewrites == 0 && reflect.DeepEqual(summaries, v.written) {
		return nil
	}
	_, err := v.rosters.Change(ctx, v.Key, func(current *roster) (*roster, error) {
		if current != nil && len(current.Killed) > 0 {
			if err := v.Sandboxes.KillAll(ctx, current.Killed); err != nil {
				return nil, err
			}
			summaries = v.summaries()
		}
		return &roster{Sandboxes: fit(summaries)}, nil
	})
	if err == nil {
		v.written = summaries
		v.rewrites.CompareAndSwap(rewrites, max(rewrites-1, 0))
	}
	return err
}

// fit gives up the labels before any sandbox.
func fit(summaries []sandbox.Record) []sandbox.Record {
	isTooLarge := func() bool {
		encoded, _ := json.Marshal(summaries)
		return len(encoded) > maxRosterBytes
	}
	if isTooLarge() {
		summaries = slices.Clone(summaries)
		for i := range summaries {
			summaries[i].Labels = nil
		}
		for isTooLarge() {
			summaries = summaries[:len(summaries)*9/10]
		}
	}
	return summaries
}

// lastKnown describes a node's sandboxes without asking it, by their ids.
func (v *inventory) lastKnown(ctx context.Context, key string) map[string]sandbox.Record {
	if v.Connected.Load() {
		asking, cancel := context.WithTimeout(ctx, membership.RefreshTimeout)
		defer cancel()
		_, _ = v.rosters.Get(asking, key) // or the cache will do
	}
	byID, listed := map[string]sandbox.Record{}, cmp.Or(v.rosters.Cached(key), &roster{})
	for _, record := range listed.Sandboxes {
		byID[record.ID] = record
	}
	for id, record := range v.stored.All() {
		if _, isListed := byID[id]; record.Node != key {
			delete(byID, id)
		} else if summary := record.Sandbox; record.Stored {
			summary.Ownership = sandbox.Stored
			byID[id] = summary
		} else if !isListed {
			summary.State = sandbox.Running
			byID[id] = summary
		}
	}
	for _, id := range listed.Killed {
		delete(byID, id)
	}
	if node := v.members.Leases.Cached(key); !node.IsLive() {
		for id, record := range byID {
			if node != nil {
				record.Node = node.Name
			}
			if record.Reason = fmt.Sprintf("its node %s was lost", record.Node); record.State == sandbox.Running {
				record.State = sandbox.Failed
			}
			byID[id] = record
		}
	}
	return byID
}

// orphanError is the answer to all but a question and a kill, for a sandbox whose node was lost.
type orphanError struct {
	error
	record sandbox.Record
}

func (e orphanError) Unwrap() error { return e.error }

func (v *inventory) explainMissing(ctx context.Context, id, beside string) error {
	stored := v.stored.Cached(id)
	owner := migration.OwnerOf(id, stored)
	if node := v.members.Leases.Cached(owner); owner != v.Key && !node.IsLive() && (node != nil || stored != nil) && !v.Sandboxes.Has(id) {
		switch record, known := v.lastKnown(ctx, owner)[id]; {
		case !known || !record.VisibleTo(tenant.Caller(ctx)):
		case record.State == sandbox.Failed:
			return orphanError{errdefs.Conflict.Errorf("sandbox %s has failed: %s", id, record.Reason), record}
		default:
			return orphanError{errdefs.Unavailable.Errorf("sandbox %s cannot be woken: %s", id, record.Reason), record}
		}
	}
	if beside != "" {
		return errdefs.NotFound.Errorf("sandbox %.80s not found on node %s, which has %s: both must be on one node", id, v.Name, beside)
	}
	return nil
}

// tombstone kills a sandbox whose node was lost: at once for all who ask, and on that node if it returns.
func (v *inventory) tombstone(ctx context.Context, id string) error {
	if err := v.RequireAPI("killing a sandbox of a lost node"); err != nil {
		return err
	}
	owner := migration.OwnerOf(id, v.stored.Cached(id))
	_, err := v.rosters.Change(ctx, owner, func(current *roster) (*roster, error) {
		current = cmp.Or(current, &roster{})
		others := slices.DeleteFunc(slices.Clone(current.Sandboxes), func(record sandbox.Record) bool { return record.ID == id })
		return &roster{others, append(slices.Clip(current.Killed), id)}, nil
	})
	if err != nil {
		return err
	}
	return v.stored.Delete(ctx, id, func(record *migration.Record) bool { return record.Node == owner })
}

// selectAll asks every node, and puts this one's first. Of one that does not answer, it gives what was last known.
func (v *inventory) selectAll(ctx context.Context, query sandbox.Query) []sandbox.Status {
	others := v.members.Leases.All()
	delete(others, v.Key)
	return append(v.selectHere(query), slices.Concat(peer.Each(slices.Collect(maps.Values(others)), func(n *Node) (statuses []sandbox.Status) {
		if answered := []sandbox.Status(nil); n.IsLive() && v.peers.Ask(ctx, n, "select", query, &answered) == nil {
			return answered
		}
		for _, record := range v.lastKnown(ctx, n.Key) {
			if query.Matches(record) {
				statuses = append(statuses, sandbox.Status{Record: record})
			}
		}
		return statuses
	})...)...)
}

// selectHere includes those that were given to this node, and have not been received yet.
func (v *inventory) selectHere(query sandbox.Query) []sandbox.Status {
	var expected []sandbox.Status // first, so that one that is received meanwhile is not missed
	for id, record := range v.stored.All() {
		if summary := record.Sandbox; record.Node == v.Key && record.Stored && !v.Sandboxes.Has(id) && query.Matches(summary) {
			summary.Node, summary.Ownership = v.Name, sandbox.Stored
			expected = append(expected, sandbox.Status{Record: summary})
		}
	}
	return append(v.Sandboxes.Select(query), expected...)
}

func (v *inventory) serveSelect(_ context.Context, query sandbox.Query, send peer.Send) {
	_ = send(v.selectHere(query), nil)
}

type renewal struct {
	Caller string
	IDs    []string
}

// renew passes renewals on to the sandboxes' nodes. A sandbox is missing only if its node says so.
func (v *inventory) renew(ctx context.Context, ids []string) []string {
	missing, byNode, nodes := []string{}, map[string][]string{}, []*Node{}
	for _, id := range ids {
		record := v.stored.Cached(id)
		switch owner := v.members.Leases.Cached(migration.OwnerOf(id, record)); {
		case owner.IsLive() && !v.IsSelf(owner):
			if byNode[owner.Key] = append(byNode[owner.Key], id); len(byNode[owner.Key]) == 1 {
				nodes = append(nodes, owner)
			}
		case !owner.IsLost() && (!record.IsStored() || !record.Sandbox.VisibleTo(tenant.Caller(ctx))):
			missing = append(missing, id)
		}
	}
	return append(missing, slices.Concat(peer.Each(nodes, func(n *Node) (gone []string) {
		_ = v.peers.Ask(ctx, n, "renew", renewal{tenant.Caller(ctx), byNode[n.Key]}, &gone)
		return gone
	})...)...)
}

func (v *inventory) serveRenew(ctx context.Context, asked renewal, send peer.Send) {
	_ = send(slices.DeleteFunc(v.Sandboxes.Renew(tenant.As(ctx, asked.Caller), asked.IDs), func(id string) bool {
		record := v.stored.Cached(id) // it may be on its way here, or have moved on
		return record != nil && record.Sandbox.VisibleTo(asked.Caller) && (record.Stored || record.Node != v.Key)
	}), nil)
}
