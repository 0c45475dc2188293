// Package sandbox is a sandbox's life. A sandbox is not its VM: it is a record
// with an id of its own, which points at an instance.
//
// Lock order: a sandbox's change, then its mu, then the Manager's mu. Only
// change is held across plugin calls and store transactions.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/backend"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/host"
	"github.com/forkd/forkd/core/instance"
	"github.com/forkd/forkd/core/label"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/store"
)

// State is where a sandbox is in its life.
type State string

// The states.
const (
	Running State = "running"
	// Failed means that its VM ended by itself. Its disk is kept until it is killed.
	Failed State = "failed"
)

// Record is what the store keeps of a sandbox.
type Record struct {
	ID        string    `json:"id"`
	State     State     `json:"state"`
	Reason    string    `json:"reason,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	// Epoch rises whenever the guest is rewound, which voids the calls made before.
	Epoch uint64 `json:"epoch"`
	// Instance is the VM behind it now, and Snapshot the id of what that started from.
	Instance string `json:"instance"`
	Snapshot string `json:"snapshot"`
	// SnapshotTag is the tag that it was spawned from.
	SnapshotTag string `json:"snapshot_tag"`
	// Env is the guest's whole environment, as NAME=value.
	Env        []string          `json:"env"`
	Labels     map[string]string `json:"labels,omitempty"`
	Reseed     bool              `json:"reseed"`
	Hypervisor string            `json:"hypervisor"`
	Isolation  string            `json:"isolation"`
}

// Status is a record with what is true of its VM at the moment.
type Status struct {
	Record
	// Pid is 0 when there is no VMM.
	Pid    int
	Memory host.Memory
}

type sandbox struct {
	// change is held through each change of the record or the instance.
	change sync.Mutex
	killed bool

	mu     sync.Mutex
	record Record
	// instance is nil unless the state is Running.
	instance *instance.Instance
}

func (s *sandbox) current() (Record, *instance.Instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.record, s.instance
}

func (s *sandbox) set(record Record, inst *instance.Instance) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.record, s.instance = record, inst
}

func (s *sandbox) status() Status {
	record, inst := s.current()
	if inst == nil {
		return Status{Record: record}
	}
	return Status{Record: record, Pid: inst.Pid, Memory: host.ProcessMemory(inst.Pid)}
}

// Parts are what a Manager works with.
type Parts struct {
	Store     *store.Store
	Backends  *backend.Set
	Runner    *instance.Runner
	Snapshots *snapshot.Catalog
	Limits    config.Limits
}

// Manager owns the sandboxes of one data folder.
type Manager struct {
	parts   Parts
	records store.Table[Record]

	mu        sync.Mutex
	sandboxes map[string]*sandbox
	// starting counts the children that were admitted and are not up yet.
	starting int
}

// Open adopts the sandboxes of the last daemon, and removes what belongs to none.
func Open(ctx context.Context, parts Parts) (*Manager, error) {
	m := &Manager{
		parts:     parts,
		records:   store.NewTable(parts.Store, "sandboxes", func(r Record) string { return r.ID }),
		sandboxes: map[string]*sandbox{},
	}
	records, err := m.records.All()
	if err != nil {
		return nil, err
	}
	wanted := map[string]bool{}
	for _, record := range records {
		wanted[record.Instance] = true
		if _, err := parts.Snapshots.HoldID(record.Snapshot); err != nil {
			slog.Warn("a sandbox has lost its snapshot", "sandbox", record.ID, "error", err)
		}
	}
	running, err := parts.Runner.Recover(ctx, wanted)
	if err != nil {
		return nil, fmt.Errorf("recovering sandboxes: %w", err)
	}
	for _, record := range records {
		if s := m.add(record, running[record.Instance]); record.State == Running && running[record.Instance] == nil {
			m.fail(s, record.Instance, "its VMM ended while no daemon was running, or the host was restarted")
		}
	}
	return m, nil
}

func (m *Manager) add(record Record, inst *instance.Instance) *sandbox {
	s := &sandbox{record: record, instance: inst}
	m.mu.Lock()
	m.sandboxes[record.ID] = s
	m.mu.Unlock()
	if inst != nil {
		inst.OnDeath(func(reason string) { m.fail(s, inst.ID, reason) })
	}
	return s
}

// fail records the end of an instance, unless the sandbox has moved on from it.
func (m *Manager) fail(s *sandbox, instanceID, reason string) {
	s.change.Lock()
	defer s.change.Unlock()
	record, _ := s.current()
	if s.killed || record.Instance != instanceID {
		return
	}
	slog.Warn("a sandbox has failed", "sandbox", record.ID, "reason", reason)
	record.State, record.Reason = Failed, reason
	s.set(record, nil)
	if err := errors.Join(m.records.Put(record), m.parts.Runner.Halt(context.Background(), instanceID)); err != nil {
		slog.Error("recording a sandbox's failure", "sandbox", record.ID, "error", err)
	}
}

// Close lets go of the sandboxes, which run on for the next daemon.
func (m *Manager) Close() {
	for _, s := range m.all() {
		s.change.Lock()
		if _, inst := s.current(); inst != nil {
			inst.Detach(errdefs.Unavailable.Errorf("the daemon is stopping"))
		}
		s.change.Unlock()
	}
}

func (m *Manager) all() []*sandbox {
	m.mu.Lock()
	defer m.mu.Unlock()
	return slices.Collect(maps.Values(m.sandboxes))
}

func (m *Manager) find(id string) (*sandbox, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if s := m.sandboxes[id]; s != nil {
		return s, nil
	}
	return nil, notFound(id)
}

func notFound(id string) error { return errdefs.NotFound.Errorf("sandbox %.80s not found", id) }

// Get describes one sandbox.
func (m *Manager) Get(id string) (Status, error) {
	s, err := m.find(id)
	if err != nil {
		return Status{}, err
	}
	return s.status(), nil
}

// List describes the sandboxes that have all the labels, the oldest first.
func (m *Manager) List(labels map[string]string) []Status {
	var statuses []Status
	for _, s := range m.all() {
		if record, _ := s.current(); label.Match(record.Labels, labels) {
			statuses = append(statuses, s.status())
		}
	}
	slices.SortFunc(statuses, func(a, b Status) int { return cmp.Or(a.CreatedAt.Compare(b.CreatedAt), cmp.Compare(a.ID, b.ID)) })
	return statuses
}

// Count returns how many sandboxes are in a state.
func (m *Manager) Count(state State) (count int) {
	for _, s := range m.all() {
		if record, _ := s.current(); record.State == state {
			count++
		}
	}
	return count
}

// Kill ends a sandbox and erases all that it owns.
func (m *Manager) Kill(ctx context.Context, id string) error {
	s, err := m.find(id)
	if err != nil {
		return err
	}
	s.change.Lock()
	defer s.change.Unlock()
	if s.killed {
		return notFound(id)
	}
	// The record goes first: what a crash leaves after that belongs to nobody, and is swept.
	if err := m.records.Delete(id); err != nil {
		return err
	}
	s.killed = true
	m.mu.Lock()
	delete(m.sandboxes, id)
	m.mu.Unlock()

	record, inst := s.current()
	if inst != nil {
		inst.Detach(errdefs.NotFound.Errorf("sandbox %s was killed", id))
	}
	if err := m.parts.Runner.Remove(ctx, record.Instance); err != nil {
		return err
	}
	m.parts.Snapshots.Release(ctx, record.Snapshot)
	return nil
}
