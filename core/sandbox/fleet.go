package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm/admission"
)

// Fleet is the other nodes of a cluster, as one node's Manager needs them.
type Fleet interface {
	// Name is this node's, and NewID returns an id that leads to it.
	Name() string
	NewID() string
	// Spread has nodes Fulfil their shares of an order: all or none.
	Spread(ctx context.Context, order Order) ([]Status, error)
	// Admit is the Gate's, within the quota that the owner has across the nodes. Cover checks that for seats that have grown.
	Admit(ctx context.Context, request admission.Request) ([]*admission.Reservation, error)
	Cover(ctx context.Context, owner string) error

	// Send puts a parcel into the store, and Enrol gives the cluster a record of the sandbox as this node's.
	Send(ctx context.Context, parcel Bundle) (objstore.Object, error)
	Enrol(ctx context.Context, record Record) error
	// Offer lets any node take the sandbox over, and Claim ends that. These two and Confirm
	// fail with ErrMoved if another node has, and with NotFound if it was killed there.
	Offer(ctx context.Context, record Record, parcel objstore.Object) error
	Claim(ctx context.Context, id string) error
	Confirm(ctx context.Context, id string) error
	// KeepsChild reports whether a child that a guest has forked was stored, and may be on its way between two nodes.
	KeepsChild(parent, id string) bool

	// Stranded describes a sandbox whose node was lost, or is nil. Bury has that killed if its node returns.
	Stranded(ctx context.Context, id string) *Record
	Bury(ctx context.Context, id string) error
	// Others has the other nodes Select, and Renew has them renew leases.
	Others(ctx context.Context, query Query) []Status
	Renew(ctx context.Context, ids []string) (missing []string)
}

// ErrMoved is wrapped by the error for a sandbox that another node has now.
var ErrMoved = errors.New("has moved to another node: try again")

// Moved returns that error.
func Moved(id string) error { return errdefs.Unavailable.Errorf("sandbox %s %w", id, ErrMoved) }

func (m *Manager) newID() string {
	if m.parts.Fleet != nil {
		return m.parts.Fleet.NewID()
	}
	return ident.New("sb")
}

func (m *Manager) node() string {
	if m.parts.Fleet != nil {
		return m.parts.Fleet.Name()
	}
	return ""
}

// Brief is what the cluster is told of a sandbox, for when its node cannot be asked.
func (r Record) Brief() Record {
	return Record{
		ID: r.ID, Tenant: r.Tenant, Node: r.Node, State: r.State, CreatedAt: r.CreatedAt, SnapshotTag: r.SnapshotTag, ForkedFrom: r.ForkedFrom, Labels: r.Labels,
		Hypervisor: r.Hypervisor, Isolation: r.Isolation, VCPUs: r.VCPUs, MemoryMiB: r.MemoryMiB, DiskMiB: r.DiskMiB, Family: Family{Head: r.Family.Head},
	}
}

// IsPinned reports whether the sandbox needs something that only its node has.
func (r Record) IsPinned() bool { return r.Pinned || len(r.Volumes) > 0 }

// stranded returns the caller's sandbox on a lost node, or nil.
func (m *Manager) stranded(ctx context.Context, id string) *Record {
	if m.parts.Fleet == nil || m.Has(id) {
		return nil
	} else if record := m.parts.Fleet.Stranded(ctx, id); record != nil && record.VisibleTo(tenant.Caller(ctx)) {
		return record
	}
	return nil
}

// errStranded is the answer to all but a question and a kill.
type errStranded struct {
	error
	record Record
}

func (e errStranded) Unwrap() error { return e.error }

func strandedError(record Record) error {
	if record.State == Failed {
		return errStranded{errdefs.Conflict.Errorf("sandbox %s has failed: %s", record.ID, record.Reason), record}
	}
	return errStranded{errdefs.Unavailable.Errorf("sandbox %s cannot be woken: %s", record.ID, record.Reason), record}
}

// Has reports whether a sandbox is on this node, whoever owns it.
func (m *Manager) Has(id string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sandboxes[id] != nil
}

// Query chooses among the sandboxes that a caller may know of.
type Query struct {
	Caller string
	Labels map[string]string
	// Call, if set, chooses those that it has started.
	Call idempotency.ID
	// Measured asks for each VM's memory too.
	Measured bool
}

// Select answers a query for this node alone, in no order.
func (m *Manager) Select(query Query) (statuses []Status) {
	for _, s := range m.all() {
		if record, _ := s.current(); query.Matches(record) && query.Measured {
			statuses = append(statuses, s.status())
		} else if query.Matches(record) {
			statuses = append(statuses, Status{Record: record})
		}
	}
	return statuses
}

// selectAll answers it for the whole cluster, the oldest first. A sandbox that is on its way between two nodes is listed once.
func (m *Manager) selectAll(ctx context.Context, query Query) []Status {
	statuses := m.Select(query)
	if m.parts.Fleet != nil {
		statuses = append(statuses, m.parts.Fleet.Others(ctx, query)...)
	}
	slices.SortStableFunc(statuses, func(a, b Status) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) })
	return slices.CompactFunc(statuses, func(a, b Status) bool { return a.ID == b.ID })
}

// Forfeit fails all that run, since the cluster has said of them that they have.
func (m *Manager) Forfeit(reason string) {
	for _, s := range m.all() {
		if record, _ := s.current(); record.State == Running {
			m.fail(s, record.Instance, reason)
		}
	}
}
