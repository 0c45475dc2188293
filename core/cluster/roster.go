package cluster

import (
	"context"
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/sandbox"
)

// maxRosterBytes is well within what etcd takes for one object.
const maxRosterBytes = 768 << 10

// roster lists a node's sandboxes, for when it cannot be asked. It is written once a second at most, however many have changed.
type roster struct {
	Sandboxes []sandbox.Record `json:"sandboxes"`
	// Killed are those that were killed while the node was lost.
	Killed []string `json:"killed,omitempty"`
}

// bookkeeping is what this node has last told the cluster.
type bookkeeping struct {
	// shares has a Share for each tenant.
	shares sync.Map

	rostering sync.Mutex
	written   []sandbox.Record
	// rewrites is how many more times the roster is to be written, changed or not.
	rewrites int
}

// bookkeepingTurn times the number of nodes is the pause between a node's reports, so their rate does not grow with the cluster.
const bookkeepingTurn = 20 * time.Millisecond

func (c *Cluster) keepBooksInTurn(ctx context.Context) {
	c.keepBooks(ctx)
	select {
	case <-time.After(time.Duration(len(c.others())) * bookkeepingTurn):
	case <-ctx.Done():
	}
}

func (c *Cluster) keepBooks(ctx context.Context) {
	warnOf(ctx, "listing this node's sandboxes for the cluster", c.writeRoster(ctx))
	for _, t := range c.Tenants.List() {
		if !t.Deleting {
			warnOf(ctx, "reporting a tenant's usage to the cluster", c.trim(ctx, t.Name), "tenant", t.Name)
		}
	}
}

// forgetBooks is for a node that was lost, whose shares the others have spent. Some may still be noting kills.
func (c *Cluster) forgetBooks() {
	c.shares.Clear()
	c.rostering.Lock()
	defer c.rostering.Unlock()
	c.rewrites = 5
}

func (c *Cluster) briefs() []sandbox.Record {
	briefs := []sandbox.Record{}
	for _, status := range c.Sandboxes.Select(sandbox.Query{}) {
		briefs = append(briefs, briefOf(status.Record))
	}
	slices.SortFunc(briefs, func(a, b sandbox.Record) int { return strings.Compare(a.ID, b.ID) })
	return briefs
}

func (c *Cluster) writeRoster(ctx context.Context) error {
	c.rostering.Lock()
	defer c.rostering.Unlock()
	briefs := c.briefs()
	if c.rewrites == 0 && reflect.DeepEqual(briefs, c.written) {
		return nil
	}
	_, err := c.rosters.Change(ctx, c.member.Key, func(current *roster) (*roster, error) {
		if current != nil && len(current.Killed) > 0 {
			if err := c.killAll(ctx, current.Killed); err != nil {
				return nil, err
			}
			briefs = c.briefs()
		}
		return &roster{Sandboxes: fit(briefs)}, nil
	})
	if err == nil {
		c.written, c.rewrites = briefs, max(c.rewrites-1, 0)
	}
	return err
}

// fit gives up the labels before any sandbox.
func fit(briefs []sandbox.Record) []sandbox.Record {
	isTooLarge := func() bool {
		encoded, _ := json.Marshal(briefs)
		return len(encoded) > maxRosterBytes
	}
	if isTooLarge() {
		briefs = slices.Clone(briefs)
		for i := range briefs {
			briefs[i].Labels = nil
		}
		for isTooLarge() {
			briefs = briefs[:len(briefs)*9/10]
		}
	}
	return briefs
}

// lastKnown describes a node's sandboxes without asking it.
func (c *Cluster) lastKnown(ctx context.Context, key string) (records []sandbox.Record) {
	if c.inTouch.Load() {
		asking, cancel := context.WithTimeout(ctx, refreshTimeout)
		defer cancel()
		_, _ = c.rosters.Get(asking, key) // or the copy will do
	}
	byID, listed := map[string]sandbox.Record{}, c.rosters.Cached(key)
	if listed == nil {
		listed = &roster{}
	}
	for _, record := range listed.Sandboxes {
		byID[record.ID] = record
	}
	for id, record := range c.kept.All() {
		if _, isListed := byID[id]; record.Node != key {
			delete(byID, id)
		} else if brief := record.Sandbox; record.Asleep {
			brief.Ownership = sandbox.Stored
			byID[id] = brief
		} else if !isListed {
			brief.State = sandbox.Running
			byID[id] = brief
		}
	}
	node := c.nodes.Cached(key)
	for id, record := range byID {
		if !node.isThere() {
			markLost(&record, node)
		}
		if !slices.Contains(listed.Killed, id) {
			records = append(records, record)
		}
	}
	return records
}

func markLost(record *sandbox.Record, node *Node) {
	if node != nil {
		record.Node = node.Name
	}
	if record.Reason = fmt.Sprintf("its node %s was lost", record.Node); record.State == sandbox.Running {
		record.State = sandbox.Failed
	}
}

// orphaned describes a sandbox whose node was lost, or is nil.
func (c *Cluster) orphaned(ctx context.Context, id string) *sandbox.Record {
	kept := c.kept.Cached(id)
	owner := ownerOf(id, kept)
	if node := c.nodes.Cached(owner); owner == c.member.Key || node.isThere() || (node == nil && kept == nil) {
		return nil
	}
	for _, record := range c.lastKnown(ctx, owner) {
		if record.ID == id {
			return &record
		}
	}
	return nil
}

// tombstone kills a sandbox whose node was lost: at once for all who ask, and on that node if it returns.
func (c *Cluster) tombstone(ctx context.Context, id string) error {
	if err := c.requireTouch("killing a sandbox of a lost node"); err != nil {
		return err
	}
	owner := ownerOf(id, c.kept.Cached(id))
	_, err := c.rosters.Change(ctx, owner, func(current *roster) (*roster, error) {
		if current == nil {
			current = &roster{}
		}
		others := slices.DeleteFunc(slices.Clone(current.Sandboxes), func(record sandbox.Record) bool { return record.ID == id })
		return &roster{others, append(slices.Clip(current.Killed), id)}, nil
	})
	if err != nil {
		return err
	}
	return c.unkeep(ctx, id, func(record *kept) bool { return record.Node == owner })
}

// Others asks the other nodes. Of one that does not answer, it gives what was last known.
func (c *Cluster) Others(ctx context.Context, query sandbox.Query) []sandbox.Status {
	nodes := c.everyNode()
	return gather(nodes, func(n *Node) (statuses []sandbox.Status) {
		if c.IsSelf(n) {
			return c.expected(query)
		} else if n.isThere() {
			if answered, err := ask[[]sandbox.Status](ctx, c, n, "select", query); err == nil {
				return answered
			}
		}
		for _, record := range c.lastKnown(ctx, n.Key) {
			if query.Matches(record) {
				statuses = append(statuses, sandbox.Status{Record: record})
			}
		}
		return statuses
	})
}

func (c *Cluster) answerSelect(_ context.Context, query sandbox.Query) ([]sandbox.Status, error) {
	expected := c.expected(query) // first, so that one that is received meanwhile is not missed
	return append(c.Sandboxes.Select(query), expected...), nil
}

// expected are those that were handed to this node, and have not been received yet.
func (c *Cluster) expected(query sandbox.Query) (expected []sandbox.Status) {
	for id, record := range c.kept.All() {
		if brief := record.Sandbox; record.Node == c.member.Key && record.Asleep && !c.Sandboxes.Has(id) && query.Matches(brief) {
			brief.Node, brief.Ownership = c.Name(), sandbox.Stored
			expected = append(expected, sandbox.Status{Record: brief})
		}
	}
	return expected
}
