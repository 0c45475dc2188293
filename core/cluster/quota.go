package cluster

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/admission"
)

// pollInterval is about how often a call that may wait looks for room.
const pollInterval = 500 * time.Millisecond

// reservation is what one owner has on the nodes.
type reservation struct {
	// Shares are by a node's key. A node raises its own before it starts anything, and lowers it afterwards.
	Shares map[string]Share `json:"shares,omitempty"`
	// Home is the node with the owner's volumes and workspaces.
	Home string `json:"home,omitempty"`
}

// Share is what a tenant has on one node, or on several.
type Share struct {
	Use       admission.Use `json:"use"`
	Paused    int           `json:"paused,omitempty"`
	Failed    int           `json:"failed,omitempty"`
	DiskBytes int64         `json:"disk_bytes,omitempty"`
}

func reservationKey(owner string) string {
	if owner == tenant.Admin {
		return "(administrator)"
	}
	return owner
}

// Elsewhere is what a tenant has on the other nodes that are not lost.
func (c *Cluster) Elsewhere(owner string) Share {
	return c.sumOfOthers(c.reservations.Cached(reservationKey(owner)))
}

func (c *Cluster) sumOfOthers(r *reservation) (sum Share) {
	if r == nil {
		return sum
	}
	for key, share := range r.Shares {
		if key != c.member.Key && c.nodes.Cached(key).isThere() {
			sum = Share{sum.Use.Plus(share.Use), sum.Paused + share.Paused, sum.Failed + share.Failed, sum.DiskBytes + share.DiskBytes}
		}
	}
	return sum
}

func (c *Cluster) hasQuota(owner string) bool {
	quota := c.Tenants.SettingsOf(owner).Quota
	return quota.Sandboxes != nil || quota.MemoryMiB != nil || quota.CPU != nil
}

// Admit is the controller's, and reserves the seats of a tenant with a quota in one write.
func (c *Cluster) Admit(ctx context.Context, request admission.Request) (seats []*admission.Reservation, err error) {
	if !c.hasQuota(request.Owner) {
		return c.Admission.Admit(ctx, request)
	}
	wait := request.Wait
	request.Wait = 0
	err = c.persist(ctx, request.Owner, wait, func() error {
		if seats, err = c.reserve(ctx, request); errors.Is(err, errdefs.OverQuota) && c.askToTrim(ctx, request.Owner) {
			seats, err = c.reserve(ctx, request)
		}
		return err
	})
	return seats, err
}

func (c *Cluster) reserve(ctx context.Context, request admission.Request) ([]*admission.Reservation, error) {
	unlock, err := c.quotaTurns.Lock(ctx, request.Owner)
	if err != nil {
		return nil, err
	}
	defer unlock()
	seats, err := c.Admission.Admit(ctx, request)
	if err == nil {
		err = c.cover(ctx, request.Owner)
	}
	if err != nil {
		for _, seat := range seats {
			seat.Release()
		}
		return nil, err
	}
	return seats, nil
}

// Grow is the controller's, within the quota that the owner has across the nodes.
func (c *Cluster) Grow(ctx context.Context, r *admission.Reservation, use admission.Use) error {
	owner := r.Owner()
	if err := c.Admission.Grow(ctx, r, use); err != nil || !c.hasQuota(owner) {
		return err
	}
	unlock, err := c.quotaTurns.Lock(ctx, owner)
	if err != nil {
		return err
	}
	defer unlock()
	return c.cover(ctx, owner)
}

// cover needs the owner's turn.
func (c *Cluster) cover(ctx context.Context, owner string) error {
	had, wanted := c.reserved(owner), c.shareOf(owner)
	if had.Use.Covers(wanted.Use) {
		return nil
	} else if err := c.requireTouch("a tenant's quota"); err != nil {
		return err
	}
	return c.writeShare(ctx, owner, wanted, func(others Share) error {
		return c.Admission.CheckQuota(owner, others.Use.Plus(had.Use), wanted.Use.Minus(had.Use))
	})
}

func (c *Cluster) shareOf(owner string) Share {
	counts := c.Sandboxes.Count(func(each string) bool { return each == owner })
	// In whole MiB, or every write of a guest would be one of the API server.
	return Share{c.Admission.Standing(owner).Use, counts[sandbox.Paused], counts[sandbox.Failed], c.Tenants.DiskBytes(owner) >> 20 << 20}
}

func (c *Cluster) reserved(owner string) Share {
	share, _ := c.shares.Load(owner)
	known, _ := share.(Share)
	return known
}

// writeShare needs the owner's turn.
func (c *Cluster) writeShare(ctx context.Context, owner string, share Share, check func(others Share) error) error {
	_, err := c.reservations.Change(ctx, owner, func(current *reservation) (*reservation, error) {
		if err := check(c.sumOfOthers(current)); err != nil {
			return nil, err
		}
		c.shares.Delete(owner) // a write whose reply is lost may have lowered it
		next := &reservation{Shares: map[string]Share{}}
		if current != nil {
			next.Home = current.Home
			maps.Copy(next.Shares, current.Shares)
		}
		next.Shares[c.member.Key] = share
		maps.DeleteFunc(next.Shares, func(key string, each Share) bool {
			return each == Share{} || c.nodes.Cached(key).IsLost() && key != c.member.Key
		})
		if current == nil && len(next.Shares) == 0 {
			return nil, nil
		}
		return next, nil
	})
	if err == nil {
		c.shares.Store(owner, share)
	}
	return err
}

// trim makes the node's share what the tenant really has here.
func (c *Cluster) trim(ctx context.Context, owner string) error {
	unlock, err := c.quotaTurns.Lock(ctx, owner)
	if err != nil {
		return err
	}
	defer unlock()
	share, listed := c.shareOf(owner), Share{}
	if r := c.reservations.Cached(owner); r != nil {
		listed = r.Shares[c.member.Key]
	}
	if share == listed && share == c.reserved(owner) {
		return nil
	}
	return c.writeShare(ctx, owner, share, func(Share) error { return nil })
}

func (c *Cluster) answerTrim(ctx context.Context, owner string) (none, error) {
	return none{}, c.trim(ctx, owner)
}

// askToTrim is for before a refusal, so that a sandbox that has just been killed does not count.
func (c *Cluster) askToTrim(ctx context.Context, owner string) (asked bool) {
	var holders []*Node
	if r := c.reservations.Cached(owner); r != nil {
		for _, n := range c.others() {
			if r.Shares[n.Key].Use.Sandboxes > 0 {
				holders = append(holders, n)
			}
		}
	}
	c.tell(ctx, holders, "trim", owner)
	return len(holders) > 0
}

// persist tries again for as long as a call may wait for room.
func (c *Cluster) persist(ctx context.Context, owner string, wait time.Duration, attempt func() error) error {
	lacksRoom := func(err error) bool { return errors.Is(err, errdefs.OverQuota) || errors.Is(err, admission.ErrFull) }
	deadline, err := time.Now().Add(wait), attempt()
	if wait <= 0 || !lacksRoom(err) {
		return err
	}
	leave, full := c.orders.queue(owner, c.config.Limits.Queued)
	if full != nil {
		return full
	}
	defer leave()
	for lacksRoom(err) && time.Now().Before(deadline) {
		select {
		case <-time.After(min(pollInterval/2+rand.N(pollInterval), time.Until(deadline))):
			err = attempt()
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	return err
}
