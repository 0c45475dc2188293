// Package quota makes a tenant's quota hold across the nodes, and knows which node has its volumes.
package quota

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/cluster/kube"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/peer"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/vm/admission"
)

// pollInterval is about how often a call that may wait looks for capacity.
const pollInterval = 500 * time.Millisecond

// Reservation is what one owner has on the nodes.
type Reservation struct {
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

// Quotas wraps the node's admission controller.
type Quotas struct {
	*membership.Local
	// Reservations has a tenant's under its name.
	Reservations *kube.Table[Reservation]
	members      *membership.Members
	peers        *peer.Endpoint
	// locks has one for each owner, held while this node's share changes.
	locks keyed.Locks
	// written has the Share that this node last wrote for each owner, and waiting counts each one's calls in Retry.
	written, waiting sync.Map
}

// New also serves the other nodes' requests to trim a share.
func New(members *membership.Members, peers *peer.Endpoint) *Quotas {
	q := &Quotas{Local: members.Local, members: members, peers: peers}
	q.Reservations = kube.NewTable[Reservation](q.API, kube.Custom("Reservation", "reservations"), true)
	peer.Handle(peers, "trim", q.Trim)
	return q
}

func keyOf(owner string) string { return cmp.Or(owner, "(administrator)") }

func orEmpty(r *Reservation) *Reservation { return cmp.Or(r, &Reservation{}) }

// Elsewhere is what a tenant has on the other nodes that are not lost.
func (q *Quotas) Elsewhere(owner string) Share {
	return q.sumOfOthers(q.Reservations.Cached(keyOf(owner)))
}

func (q *Quotas) sumOfOthers(r *Reservation) (sum Share) {
	for key, share := range orEmpty(r).Shares {
		if key != q.Key && q.members.Leases.Cached(key).IsLive() {
			sum = Share{sum.Use.Plus(share.Use), sum.Paused + share.Paused, sum.Failed + share.Failed, sum.DiskBytes + share.DiskBytes}
		}
	}
	return sum
}

func (q *Quotas) hasQuota(owner string) bool {
	quota := q.Tenants.SettingsOf(owner).Quota
	return quota.Sandboxes != nil || quota.MemoryMiB != nil || quota.CPU != nil
}

// Check refuses early, and in the terms of a whole spawn. What makes the quota hold is each node's Admit.
func (q *Quotas) Check(ctx context.Context, owner string, use admission.Use) error {
	check := func() error {
		return q.Admission.CheckQuota(owner, q.Elsewhere(owner).Use.Plus(q.Admission.Standing(owner).Use), use)
	}
	if check() != nil && q.askToTrim(ctx, owner) && q.Connected.Load() {
		_, _ = q.Reservations.Get(ctx, owner) // or the cache will do
	}
	return check()
}

// Admit is the controller's. For a tenant with a quota it raises this node's share, in one write.
func (q *Quotas) Admit(ctx context.Context, request admission.Request) (granted []*admission.Reservation, err error) {
	if !q.hasQuota(request.Owner) {
		return q.Admission.Admit(ctx, request)
	}
	wait := request.Wait
	request.Wait = 0
	err = q.Retry(ctx, request.Owner, wait, func() error {
		if granted, err = q.reserve(ctx, request); errors.Is(err, errdefs.OverQuota) && q.askToTrim(ctx, request.Owner) {
			granted, err = q.reserve(ctx, request)
		}
		return err
	})
	return granted, err
}

func (q *Quotas) reserve(ctx context.Context, request admission.Request) ([]*admission.Reservation, error) {
	unlock, err := q.locks.Lock(ctx, request.Owner)
	if err != nil {
		return nil, err
	}
	defer unlock()
	granted, err := q.Admission.Admit(ctx, request)
	if err == nil {
		err = q.raise(ctx, request.Owner)
	}
	if err != nil {
		for _, reservation := range granted {
			reservation.Release()
		}
		return nil, err
	}
	return granted, nil
}

// Grow is the controller's, within the quota that the owner has across the nodes.
func (q *Quotas) Grow(ctx context.Context, r *admission.Reservation, use admission.Use) error {
	owner := r.Owner()
	if err := q.Admission.Grow(ctx, r, use); err != nil || !q.hasQuota(owner) {
		return err
	}
	unlock, err := q.locks.Lock(ctx, owner)
	if err != nil {
		return err
	}
	defer unlock()
	return q.raise(ctx, owner)
}

// raise makes this node's share cover what it has admitted. It needs the owner's lock.
func (q *Quotas) raise(ctx context.Context, owner string) error {
	had, wanted := q.shares(owner)
	if had.Use.Covers(wanted.Use) {
		return nil
	} else if err := q.RequireAPI("a tenant's quota"); err != nil {
		return err
	}
	return q.write(ctx, owner, wanted, func(others Share) error {
		return q.Admission.CheckQuota(owner, others.Use.Plus(had.Use), wanted.Use.Minus(had.Use))
	})
}

// shares returns what this node last wrote for an owner, and what the owner really has here.
func (q *Quotas) shares(owner string) (written, actual Share) {
	last, _ := q.written.Load(owner)
	written, _ = last.(Share)
	counts := q.Sandboxes.Count(func(each string) bool { return each == owner })
	// In whole MiB, or every write of a guest would be one of the API server.
	return written, Share{q.Admission.Standing(owner).Use, counts[sandbox.Paused], counts[sandbox.Failed], q.Tenants.DiskBytes(owner) >> 20 << 20}
}

// write needs the owner's lock.
func (q *Quotas) write(ctx context.Context, owner string, share Share, check func(others Share) error) error {
	_, err := q.Reservations.Change(ctx, owner, func(current *Reservation) (*Reservation, error) {
		if err := check(q.sumOfOthers(current)); err != nil {
			return nil, err
		}
		q.written.Delete(owner) // a write whose reply is lost may have lowered it
		next := &Reservation{map[string]Share{}, orEmpty(current).Home}
		maps.Copy(next.Shares, orEmpty(current).Shares)
		next.Shares[q.Key] = share
		maps.DeleteFunc(next.Shares, func(key string, each Share) bool {
			return each == Share{} || q.members.Leases.Cached(key).IsLost() && key != q.Key
		})
		if current == nil && len(next.Shares) == 0 {
			return nil, nil
		}
		return next, nil
	})
	if err == nil {
		q.written.Store(owner, share)
	}
	return err
}

// Trim makes this node's share what the tenant really has here.
func (q *Quotas) Trim(ctx context.Context, owner string) error {
	unlock, err := q.locks.Lock(ctx, owner)
	if err != nil {
		return err
	}
	defer unlock()
	written, actual := q.shares(owner)
	if actual == written && actual == orEmpty(q.Reservations.Cached(owner)).Shares[q.Key] {
		return nil
	}
	return q.write(ctx, owner, actual, func(Share) error { return nil })
}

// Reset is for a node that was lost, whose shares the others have spent.
func (q *Quotas) Reset() { q.written.Clear() }

// askToTrim is for before a refusal, so that a sandbox that has just been killed does not count.
func (q *Quotas) askToTrim(ctx context.Context, owner string) (asked bool) {
	shares := orEmpty(q.Reservations.Cached(owner)).Shares
	holders := slices.DeleteFunc(q.members.Others(), func(n *membership.Node) bool { return shares[n.Key].Use.Sandboxes == 0 })
	q.peers.Broadcast(ctx, holders, "trim", owner)
	return len(holders) > 0
}

// Retry repeats an attempt for as long as a call may wait for capacity.
func (q *Quotas) Retry(ctx context.Context, owner string, wait time.Duration, attempt func() error) error {
	isFull := func(err error) bool { return errors.Is(err, errdefs.OverQuota) || errors.Is(err, admission.ErrFull) }
	deadline, err := time.Now().Add(wait), attempt()
	if wait <= 0 || !isFull(err) {
		return err
	}
	waiting, _ := q.waiting.LoadOrStore(owner, new(atomic.Int64))
	defer waiting.(*atomic.Int64).Add(-1)
	if limit := q.Config.Limits.Queued; waiting.(*atomic.Int64).Add(1) > int64(limit) {
		return errdefs.OverQuota.Errorf("%d calls are waiting for capacity already, which is the limit (limits.queued)", limit)
	}
	for isFull(err) && time.Now().Before(deadline) {
		if err := ctxutil.Sleep(ctx, min(pollInterval/2+rand.N(pollInterval), time.Until(deadline))); err != nil {
			return err
		}
		err = attempt()
	}
	return err
}

// Home returns the node that has an owner's volumes and workspaces, or nil for this one.
// With claim, this node becomes that if there is none.
func (q *Quotas) Home(ctx context.Context, owner string, claim bool) (_ *membership.Node, err error) {
	leases, r := q.members.Leases, orEmpty(q.Reservations.Cached(keyOf(owner)))
	if r.Home != q.Key && leases.Cached(r.Home) == nil {
		if err := q.RequireAPI("finding the node with the volumes and workspaces"); err != nil {
			return nil, err
		}
		r, err = q.Reservations.Change(ctx, keyOf(owner), func(current *Reservation) (*Reservation, error) {
			if current != nil {
				if home, err := leases.Get(ctx, current.Home); err != nil || home != nil {
					return current, err
				}
			}
			if claim {
				return &Reservation{orEmpty(current).Shares, q.Key}, nil
			}
			return current, nil
		})
	}
	switch home := leases.Cached(orEmpty(r).Home); {
	case err != nil || q.IsSelf(home):
		return nil, err
	case home.IsLost():
		return nil, errdefs.Unavailable.Errorf("node %s has the volumes and workspaces, and is lost", home.Name)
	default:
		return home, nil
	}
}

// IsHome reports whether a node has anybody's volumes and workspaces.
func (q *Quotas) IsHome(key string) bool {
	return slices.ContainsFunc(slices.Collect(maps.Values(q.Reservations.All())), func(r *Reservation) bool { return r.Home == key })
}
