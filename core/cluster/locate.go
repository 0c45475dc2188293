package cluster

import (
	"context"
	"regexp"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

var idShape = regexp.MustCompile(`^sb-[0-9a-f]{24}$`)

// lookups bounds the questions to the API server that callers without a token can cause.
var lookups = make(chan struct{}, 8)

// Locate returns the node that has a sandbox, or nil if this one is to answer for it.
// doubt is for a call that another node has sent here, since one of the two may be behind.
func (c *Cluster) Locate(ctx context.Context, id string, doubt bool) (*Node, error) {
	if c.isDraining() && c.Sandboxes.Has(id) {
		_, _ = c.Sandboxes.Settled(tenant.As(ctx, tenant.Admin), id) // it may be on its way out
	}
	record := c.kept.Cached(id)
	if !idShape.MatchString(id) || (c.Sandboxes.Has(id) && (record == nil || record.Node == c.member.Key)) {
		return nil, nil
	}
	if owner := c.nodes.Cached(ownerOf(id, record)); doubt || !owner.isThere() || c.IsSelf(owner) {
		record = c.lookUp(ctx, id)
	}
	key := ownerOf(id, record)
	if key != c.member.Key && !c.nodes.Cached(key).isThere() && record != nil && record.Asleep {
		heir := c.heirOf(record.Sandbox, record.Platform, key)
		if heir == nil {
			return nil, nil
		}
		err := c.requireTouch("a stored sandbox")
		if err == nil {
			record, err = c.handOver(ctx, id, key, heir)
		}
		if err != nil {
			return nil, err
		}
		key = ownerOf(id, record)
	}
	if key == c.member.Key && record != nil {
		return nil, c.receiveFamily(ctx, record)
	} else if owner := c.nodes.Cached(key); key != c.member.Key && owner.isThere() {
		return owner, nil
	} else if owner == nil && key != c.member.Key && !c.inTouch.Load() {
		return nil, errdefs.Unavailable.Errorf("node %s does not know the node of sandbox %s, and cannot reach the Kubernetes API server", c.Name(), id)
	}
	return nil, nil
}

// lookUp brings the copies of a sandbox's record and of its node's Lease up to date, if it can.
func (c *Cluster) lookUp(ctx context.Context, id string) *kept {
	ctx, cancel := context.WithTimeout(ctx, refreshTimeout)
	defer cancel()
	if c.inTouch.Load() {
		select {
		case lookups <- struct{}{}:
			defer func() { <-lookups }()
			_, _ = c.kept.Get(ctx, id)
			if key := ownerOf(id, c.kept.Cached(id)); !c.nodes.Cached(key).isThere() {
				_, _ = c.nodes.Get(ctx, key)
			}
		case <-ctx.Done():
		}
	}
	return c.kept.Cached(id)
}

// receiveFamily leaves no parent awake without the children that it may be waiting for.
func (c *Cluster) receiveFamily(ctx context.Context, member *kept) error {
	for id, record := range c.kept.All() {
		if family(record.Sandbox) != family(member.Sandbox) || !record.Asleep {
			continue
		} else if record.Node != c.member.Key && !c.nodes.Cached(record.Node).isThere() {
			if _, err := c.handOver(ctx, id, record.Node, c.self()); err != nil {
				return err
			}
		}
		if err := c.receive(ctx, id); err != nil {
			return err
		}
	}
	return nil
}

type renewal struct {
	Caller string
	IDs    []string
}

// Renew passes renewals on to the sandboxes' nodes. A sandbox is missing only if its node says so.
func (c *Cluster) Renew(ctx context.Context, ids []string) []string {
	missing, byNode, nodes := []string{}, map[string][]string{}, []*Node{}
	for _, id := range ids {
		record := c.kept.Cached(id)
		switch owner := c.nodes.Cached(ownerOf(id, record)); {
		case owner.isThere() && !c.IsSelf(owner):
			if byNode[owner.Key] = append(byNode[owner.Key], id); len(byNode[owner.Key]) == 1 {
				nodes = append(nodes, owner)
			}
		case !owner.IsLost() && !isOnItsWay(record, tenant.Caller(ctx)):
			missing = append(missing, id)
		}
	}
	return append(missing, gather(nodes, func(n *Node) []string {
		gone, _ := ask[[]string](ctx, c, n, "renew", renewal{tenant.Caller(ctx), byNode[n.Key]})
		return gone
	})...)
}

func isOnItsWay(record *kept, caller string) bool {
	return record != nil && record.Asleep && sandbox.Query{Caller: caller}.Matches(record.Sandbox)
}

func (c *Cluster) answerRenew(ctx context.Context, asked renewal) (missing []string, _ error) {
	for _, id := range c.Sandboxes.Renew(tenant.As(ctx, asked.Caller), asked.IDs) {
		if record := c.kept.Cached(id); !isOnItsWay(record, asked.Caller) && (record == nil || record.Node == c.member.Key || !record.Sandbox.VisibleTo(asked.Caller)) {
			missing = append(missing, id)
		}
	}
	return missing, nil
}
