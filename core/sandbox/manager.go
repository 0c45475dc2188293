// Package sandbox is the state machine of a sandbox. A sandbox is not its VM: it is a record with an id of its own,
// which points at an instance. Features are the packages below this one, and work through four things:
// Visit calls the guest, Edit changes the record, an Operation captures or replaces the VM, and Hooks follow the changes.
//
// Lock order: a sandbox's waking, operating, editing and mu, then the Manager's mu. Only an Operation may wait for a guest.
// A fork lets go of its source before it starts the children.
package sandbox

import (
	"context"
	"maps"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/volume"
)

// Service is the calls that start, find and end sandboxes. Manager serves them on this host, and a wrapper can serve them across hosts.
type Service interface {
	Spawn(ctx context.Context, tag string, request Request) ([]Status, error)
	Fork(ctx context.Context, id string, request Request) ([]Status, error)
	Get(ctx context.Context, id string) (Status, error)
	Record(ctx context.Context, id string) (Record, error)
	List(ctx context.Context, query Query) []Status
	Update(ctx context.Context, id string, settings Settings) (Status, error)
	Renew(ctx context.Context, ids []string) (missing []string)
	Pause(ctx context.Context, id string) (Status, error)
	Resume(ctx context.Context, id string, options ResumeOptions) (Status, error)
	Restart(ctx context.Context, id string) (Status, error)
	Rollback(ctx context.Context, id, tag string) (Status, error)
	Branch(ctx context.Context, id string, request BranchRequest) (snapshot.Summary, error)
	Kill(ctx context.Context, id string) error
}

// Parts are what a Manager and the features work with.
type Parts struct {
	Store     *store.Store
	Backends  *backend.Set
	Launcher  *vm.Launcher
	Snapshots *snapshot.Catalog
	// Restorable returns, held, what to restore in place of a held snapshot. It may have to remake that first, and queue for capacity to do so.
	Restorable func(ctx context.Context, held *snapshot.Manifest, size snapshot.Size, wait time.Duration) (*snapshot.Manifest, error)
	Vault      *secret.Vault
	Volumes    *volume.Manager
	Limits     config.Limits
	Tenants    *tenant.Registry
	// Events is told of each change, with the Record.
	Events *event.Bus
	// LeaseGrace is how long a sandbox is kept after its lease has lapsed.
	LeaseGrace time.Duration
	// Node is what a sandbox's Placement starts with.
	Node string
}

// Manager owns the sandboxes of one data directory.
type Manager struct {
	Parts
	Delegates
	records  store.Table[Record]
	networks networks
	hooks    []Hooks
	// capturing has a slot for each capture that is being written.
	capturing *admission.FairSemaphore
	// preemptible counts the sandboxes that run, and may be preempted.
	preemptible atomic.Int64

	mu        sync.Mutex
	sandboxes map[string]*Sandbox
	byCall    map[idempotency.ID][]*Sandbox
	// erasing has those that were removed, and whose VM or files are still there.
	erasing map[*Sandbox]bool
}

// Records is the store's table of sandboxes.
func Records(s *store.Store) store.Table[Record] {
	return store.NewTable(s, "sandboxes", func(r Record) string { return r.ID })
}

// New returns a manager without sandboxes. Register the features, and then call Recover.
func New(parts Parts) *Manager {
	captures := max(4, runtime.GOMAXPROCS(0))
	m := &Manager{
		Parts: parts, networks: networks{&parts}, records: Records(parts.Store), capturing: admission.NewFairSemaphore(captures, captures),
		sandboxes: map[string]*Sandbox{}, byCall: map[idempotency.ID][]*Sandbox{}, erasing: map[*Sandbox]bool{},
	}
	m.Delegates = Delegates{
		NewID:    func() string { return ident.New("sb") },
		Claim:    func(context.Context, *Editor) error { return nil },
		Fetch:    func(context.Context, *Sandbox) error { return nil },
		Missing:  func(context.Context, string, string) error { return nil },
		TakeWarm: func(*snapshot.Manifest, Record, int) []WarmVM { return nil },
	}
	parts.Tenants.OnDelete(m.eraseTenant)
	parts.Launcher.Controller.SetPreempter(preempter{m})
	return m
}

// Insert adds a paused sandbox that another host had.
func (m *Manager) Insert(record Record) error {
	if err := m.records.Put(record); err != nil {
		return err
	}
	m.Snapshots.Retain(record.Refs()...)
	m.add(record, nil)
	return nil
}

// add takes over the references of a record that is stored.
func (m *Manager) add(record Record, inst *vm.Instance) *Sandbox {
	s := &Sandbox{ID: record.ID, m: m, renewed: time.Now(), erased: make(chan struct{}), waking: newLock(), operating: newLock(), editing: newLock()}
	s.life, s.end = context.WithCancelCause(context.Background())
	_ = s.LockRecord(s.life, func(e *Editor) error {
		e.set(record, inst)
		m.mu.Lock()
		defer m.mu.Unlock()
		if m.sandboxes[s.ID] = s; record.Call != 0 {
			m.byCall[record.Call] = append(m.byCall[record.Call], s)
		}
		m.Events.Publish(event.Created, record)
		return nil
	})
	for _, h := range m.hooks {
		if h.Added != nil {
			h.Added(s)
		}
	}
	return s
}

func (m *Manager) forget(s *Sandbox) {
	m.preemptible.Add(-s.Record().preemptibleVMs())
	call := s.Record().Call
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.sandboxes, s.ID)
	m.erasing[s] = true
	if m.byCall[call] = slices.DeleteFunc(m.byCall[call], func(other *Sandbox) bool { return other == s }); len(m.byCall[call]) == 0 {
		delete(m.byCall, call)
	}
}

// Close lets go of the sandboxes, which run on for the next daemon. It waits for operations and kills that are under way.
func (m *Manager) Close() {
	m.AwaitErasures() // a parent's kill goes on to its children
	all := m.All()
	for _, s := range all {
		_ = s.LockRecord(context.Background(), func(e *Editor) error {
			e.endLife(errdefs.Unavailable.Errorf("the daemon is stopping"))
			return nil
		})
	}
	for _, s := range all {
		s.letGo()
	}
	m.AwaitErasures()
}

// AwaitErasures waits until the sandboxes that have been removed so far are erased.
func (m *Manager) AwaitErasures() {
	m.mu.Lock()
	erasing := slices.Collect(maps.Keys(m.erasing))
	m.mu.Unlock()
	for _, s := range erasing {
		_ = s.AwaitErased() // the next daemon sweeps what is left
	}
}
