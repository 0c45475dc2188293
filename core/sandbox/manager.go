// Package sandbox is a sandbox's life. A sandbox is not its VM: it is a record
// with an id of its own, which points at an instance.
//
// Lock order: a sandbox's storing, then its change, then its mu, then the Manager's mu. Only
// change is held across plugin calls and store transactions. A fork lets go of
// its source before it starts the children. A parent's change comes before that of
// a child that it has forked from inside.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/volume"
)

// Parts are what a Manager works with.
type Parts struct {
	Store     *store.Store
	Backends  *backend.Set
	Runner    *vm.Runner
	Snapshots *snapshot.Catalog
	// Restorable returns, held, what to restore in place of a held snapshot. It may have to remake that first, and queue for room to do so.
	Restorable func(ctx context.Context, held *snapshot.Manifest, wait time.Duration) (*snapshot.Manifest, error)
	Vault      *secret.Vault
	Volumes    *volume.Manager
	Limits     config.Limits
	Tenants    *tenant.Registry
	Gate       *admission.Controller
	// HistoryDir has a log for each sandbox that has run anything, and OutboxDir a ledger for each that has released anything.
	HistoryDir, OutboxDir string
	// Events is told of each change, with the Record.
	Events *event.Bus
	// LeaseGrace is how long a sandbox is kept after its lease has lapsed.
	LeaseGrace time.Duration
	// PoolSize is that of the default snapshot, unless it has its own.
	PoolSize int
	// LoopbackOnly refuses to publish a port beyond loopback.
	LoopbackOnly bool
	// Fleet is nil outside a cluster.
	Fleet Fleet
}

// Manager owns the sandboxes of one data directory.
type Manager struct {
	parts   Parts
	records store.Table[Record]
	// branching has a turn for each capture that is being written, and starting for each VM that is being started.
	branching, starting *admission.FairSemaphore
	// comparing has one for each diff and merge.
	comparing *admission.FairSemaphore
	// recovered is closed once the last daemon's sandboxes can all be found.
	recovered chan struct{}
	stopMeter func()
	pool      *pool

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	byCall    map[idempotency.ID][]*sandbox
}

// Records is the store's table of sandboxes.
func Records(s *store.Store) store.Table[Record] {
	return store.NewTable(s, "sandboxes", func(r Record) string { return r.ID })
}

// Open adopts the sandboxes of the last daemon, and removes what belongs to none.
func Open(ctx context.Context, parts Parts) (*Manager, error) {
	// A start is mostly CPU. More at once would only make each guest's clock arrive later.
	captures, starts := max(4, runtime.GOMAXPROCS(0)), 2*runtime.GOMAXPROCS(0)
	m := &Manager{
		parts:     parts,
		records:   Records(parts.Store),
		branching: admission.NewFairSemaphore(captures, captures),
		starting:  admission.NewFairSemaphore(starts, starts),
		comparing: admission.NewFairSemaphore(maxReaders, readersPerTenant),
		recovered: make(chan struct{}),
		sandboxes: map[string]*sandbox{},
		byCall:    map[idempotency.ID][]*sandbox{},
	}
	m.pool = newPool(m)
	if err := m.recover(ctx); err != nil {
		return nil, err
	}
	close(m.recovered)
	parts.Tenants.OnDelete(m.eraseTenant)
	m.pool.open()
	var metering context.Context
	metering, m.stopMeter = context.WithCancel(context.Background())
	go m.meterDisks(metering)
	return m, nil
}

// add takes over the record's holds, and the instance's seat.
func (m *Manager) add(record Record, inst *vm.Instance, seat *admission.Reservation) *sandbox {
	s := &sandbox{
		renewed: time.Now(), seat: seat, history: history.At(filepath.Join(m.parts.HistoryDir, record.ID)),
		waking: make(chan struct{}, 1), releasing: make(chan struct{}, 1), stopAttending: func() {},
	}
	s.settled, s.settle = context.WithCancel(context.Background())
	s.life, s.end = context.WithCancelCause(context.Background())
	s.change.Lock()
	defer s.change.Unlock()
	m.set(s, record, inst)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sandboxes[record.ID] = s
	m.noteCall(s, record.Call)
	m.parts.Events.Publish(event.Created, record)
	return s
}

// set needs change.
func (m *Manager) set(s *sandbox, record Record, inst *vm.Instance) {
	defer s.settleSeat()
	m.followVolumes(s, record, inst)
	m.followAsks(s, record, inst)
	if record.Family.Result != nil || record.State == Failed || s.wasKilled() {
		defer s.settle()
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if record.Instance != s.record.Instance {
		m.countDisk(s, 0)
	}
	if inst != nil && inst != s.instance {
		s.lastUsed = time.Now()
		inst.OnDeath(func(reason string) { m.fail(s, inst.ID, reason) })
	}
	if s.record.ID != "" && s.gone == nil {
		m.parts.Events.Publish(event.Changed, record)
	}
	s.record, s.instance = record, inst
	m.schedule(s)
}

// save is set that first stores the record and takes its holds. It returns
// the function that releases the last record's, once nothing uses them.
func (m *Manager) save(ctx context.Context, s *sandbox, record Record, inst *vm.Instance) (release func(), err error) {
	if err := m.records.Put(record); err != nil {
		return nil, err
	}
	old, _ := s.current()
	m.parts.Snapshots.Retain(record.holds()...)
	m.set(s, record, inst)
	return func() { m.parts.Snapshots.Release(ctx, old.holds()...) }, nil
}

// amend stores a change that leaves the instance and the holds alone. It needs change.
func (m *Manager) amend(s *sandbox, edit func(*Record)) error {
	if err := m.claim(context.Background(), s); err != nil {
		return err
	}
	record, inst := s.current()
	edit(&record)
	err := m.records.Put(record)
	if err == nil {
		m.set(s, record, inst)
	}
	return err
}

// lock returns a sandbox with its change held.
func (m *Manager) lock(ctx context.Context, id string) (*sandbox, error) {
	s, err := m.find(ctx, id)
	if err != nil {
		return nil, err
	}
	s.change.Lock()
	if s.gone != nil {
		s.change.Unlock()
		return nil, s.gone
	}
	return s, nil
}

// change runs one step on a locked sandbox, and returns how that left it.
func (m *Manager) change(ctx context.Context, id string, step func(*sandbox) error) (Status, error) {
	s, err := m.lock(ctx, id)
	if err != nil {
		return Status{}, err
	}
	defer s.change.Unlock()
	if err := step(s); err != nil {
		return Status{}, err
	}
	return s.status(), nil
}

// fail records the end of an instance, unless the sandbox has moved on from it.
func (m *Manager) fail(s *sandbox, instanceID, reason string) {
	s.change.Lock()
	defer s.change.Unlock()
	record, _ := s.current()
	if s.gone != nil || record.Instance != instanceID || record.State == Failed { // the first cause is the true one
		return
	}
	reason = m.parts.Runner.BlameLimit(instanceID, record.Limits, errors.New(reason)).Error()
	slog.Warn("a sandbox has failed", "sandbox", record.ID, "reason", reason)
	record.PastDenials = m.lastDenials(context.Background(), record)
	record.State, record.Reason = Failed, reason
	err := errors.Join(m.parts.Runner.Halt(context.Background(), instanceID), m.records.Put(record))
	if m.set(s, record, nil); err != nil {
		slog.Error("recording a sandbox's failure", "sandbox", record.ID, "error", err)
	}
}

func failedError(record Record) error {
	return errdefs.Conflict.Errorf("sandbox %s has failed, and can be restarted from its disk: %s", record.ID, record.Reason)
}

// Close lets go of the sandboxes, which run on for the next daemon. It waits for changes that are under way.
func (m *Manager) Close() {
	m.stopMeter()
	m.pool.close()
	for _, s := range m.all() {
		defer s.announceKill()() // a recipe may take minutes
		s.change.Lock()
		_, inst := s.current()
		s.gone = cmp.Or(s.gone, errdefs.Unavailable.Errorf("the daemon is stopping"))
		s.end(s.gone)
		s.endCalls(inst, s.gone)
		s.stopListening()
		s.change.Unlock()
	}
}

func (m *Manager) all() []*sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

// Kill ends a sandbox and erases all that it owns.
func (m *Manager) Kill(ctx context.Context, id string) error {
	if s := m.findHere(ctx, id); s != nil {
		defer s.announceKill()()
	}
	_, err := m.change(ctx, id, func(s *sandbox) error { return m.kill(ctx, s) })
	if _, isStranded := errors.AsType[errStranded](err); isStranded {
		return m.parts.Fleet.Bury(ctx, id)
	}
	return err
}

func (m *Manager) kill(ctx context.Context, s *sandbox) error {
	if err := m.claim(ctx, s); err != nil {
		return err
	}
	record, _ := s.current()
	return m.remove(ctx, s, errdefs.NotFound.Errorf("sandbox %s not found: it was killed", record.ID))
}

// remove erases this node's part of a sandbox, which was killed or has moved.
func (m *Manager) remove(ctx context.Context, s *sandbox, why error) error {
	record, inst := s.current()
	// The record goes first: what a crash leaves after that belongs to nobody, and is swept.
	if err := m.records.Delete(record.ID); err != nil {
		return err
	}
	s.gone = why
	s.end(s.gone)
	s.endCalls(inst, s.gone)
	s.stopListening()
	m.set(s, Record{ID: record.ID, Tenant: record.Tenant, State: record.State}, nil) // which stops its timer
	m.mu.Lock()
	delete(m.sandboxes, record.ID)
	m.forgetCall(s, record.Call)
	m.mu.Unlock()
	if s.wasKilled() {
		m.parts.Events.Publish(event.Removed, record)
	}
	err := errors.Join(s.history.Erase(), os.RemoveAll(string(m.ledgerOf(record.ID))))
	if record.Family.Limit > 0 && s.wasKilled() {
		err = errors.Join(err, m.killAll(ctx, m.childrenOf(record.ID)))
	}
	if record.Checkpoints > 0 {
		err = errors.Join(err, m.parts.Snapshots.DeleteCheckpoints(ctx, func(sandbox, _ string) bool { return sandbox == record.ID }))
	}
	return errors.Join(err, m.retire(ctx, record, func() { m.parts.Snapshots.Release(ctx, record.holds()...) }))
}

// retire removes a record's instance, if it has one, and only then releases what that was using.
func (m *Manager) retire(ctx context.Context, old Record, release func()) error {
	if old.Instance != "" {
		if err := m.parts.Runner.Remove(ctx, old.Instance); err != nil {
			return err
		}
	}
	release()
	return nil
}
