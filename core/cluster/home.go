package cluster

import (
	"context"

	"github.com/forkd/forkd/core/errdefs"
)

// Home returns the node that has an owner's volumes and workspaces, or nil for this one.
// With settle, this node becomes that if there is none.
func (c *Cluster) Home(ctx context.Context, owner string, settle bool) (*Node, error) {
	homeOf := func(r *reservation) *Node {
		if r == nil {
			return nil
		}
		return c.nodes.Cached(r.Home)
	}
	key := reservationKey(owner)
	r := c.reservations.Cached(key)
	if homeOf(r) == nil && (r == nil || r.Home != c.member.Key) {
		err := c.requireTouch("finding the node with the volumes and workspaces")
		if err == nil {
			r, err = c.reservations.Change(ctx, key, func(current *reservation) (*reservation, error) {
				if current == nil && settle {
					return &reservation{Home: c.member.Key}, nil
				} else if current == nil {
					return nil, nil
				} else if home, err := c.nodes.Get(ctx, current.Home); err != nil || home != nil || !settle {
					return current, err
				}
				return &reservation{current.Shares, c.member.Key}, nil
			})
		}
		if err != nil {
			return nil, err
		}
	}
	switch home := homeOf(r); {
	case home == nil || c.IsSelf(home):
		return nil, nil
	case home.IsLost():
		return nil, errdefs.Unavailable.Errorf("node %s has the volumes and workspaces, and is lost", home.Name)
	default:
		return home, nil
	}
}

func (c *Cluster) isHome(key string) bool {
	for _, r := range c.reservations.All() {
		if r.Home == key {
			return true
		}
	}
	return false
}

// Meeting returns the node at which all calls on a topic meet, or nil for this one.
func (c *Cluster) Meeting(topic string) *Node {
	if n := c.elect(topic, (*Node).takesWork); n != nil && !c.IsSelf(n) {
		return n
	}
	return nil
}
