// Package workspace is the Rust forkd's way to put a sandbox away: a name under
// which it is saved as a snapshot and killed, and later started anew.
package workspace

import (
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// The values of Status.
const (
	Running   = "running"
	Suspended = "suspended"
	// Stale means that its sandbox has failed or was killed.
	Stale = "stale"
)

// Workspace is what the store keeps, and its present status.
type Workspace struct {
	ID         string        `json:"id"`
	Name       string        `json:"name"`
	Tenant     string        `json:"tenant,omitempty"`
	SourceTag  string        `json:"source_tag"`
	StateTag   string        `json:"state_tag,omitempty"`
	Sandbox    string        `json:"sandbox,omitempty"`
	CreatedAt  time.Time     `json:"created_at"`
	LastActive time.Time     `json:"last_active"`
	Limits     cgroup.Limits `json:"limits,omitzero"`
	Status     string        `json:"-"`
	// Egress is its last sandbox's network and secrets, which the next one carries on with.
	Egress sandbox.Egress `json:"egress,omitzero"`
}

func (w Workspace) key() string { return tenant.Key(w.Tenant, w.Name) }

func keyOf(ctx context.Context, name string) string { return tenant.Key(tenant.Caller(ctx), name) }

// Manager owns the workspaces of one data directory.
type Manager struct {
	table     store.Table[Workspace]
	sandboxes sandbox.Service
	snapshots *snapshot.Catalog

	byName keyed.Table[Workspace]
	// busy is held for a name that is being changed.
	busy keyed.Locks
}

// Open reads the workspaces.
func Open(s *store.Store, sandboxes sandbox.Service, snapshots *snapshot.Catalog) (*Manager, error) {
	m := &Manager{table: store.NewTable(s, "workspaces", Workspace.key), sandboxes: sandboxes, snapshots: snapshots}
	stored, err := m.table.All()
	for _, w := range stored {
		m.byName.Put(w.key(), w)
	}
	return m, err
}

func (m *Manager) withStatus(ctx context.Context, w Workspace) Workspace {
	switch live, err := m.sandboxes.Get(ctx, w.Sandbox); {
	case w.Sandbox == "":
		w.Status = Suspended
	case err != nil || live.State == sandbox.Failed:
		w.Status = Stale
	default:
		w.Status = Running
	}
	return w
}

// List returns the caller's workspaces by name.
func (m *Manager) List(ctx context.Context) []Workspace {
	all := slices.SortedFunc(maps.Values(m.byName.All()), func(a, b Workspace) int { return cmp.Compare(a.Name, b.Name) })
	all = slices.DeleteFunc(all, func(w Workspace) bool { return w.Tenant != tenant.Caller(ctx) })
	for i := range all {
		all[i] = m.withStatus(ctx, all[i])
	}
	return all
}

// Get describes one workspace.
func (m *Manager) Get(ctx context.Context, name string) (Workspace, error) {
	w := m.byName.Get(keyOf(ctx, name))
	if w.ID == "" {
		return Workspace{}, errdefs.NotFound.Errorf("workspace %.80s not found", name)
	}
	return m.withStatus(ctx, w), nil
}

// claim keeps other changes off a name until done is called.
func (m *Manager) claim(ctx context.Context, name string) (done func(), err error) {
	if done, _ = m.busy.TryLock(keyOf(ctx, name)); done == nil {
		return nil, errdefs.Conflict.Errorf("workspace %.80s is being changed by another call", name)
	}
	return done, nil
}

func (m *Manager) change(ctx context.Context, name string, step func(Workspace) error) (Workspace, error) {
	done, err := m.claim(ctx, name)
	if err != nil {
		return Workspace{}, err
	}
	defer done()
	w, err := m.Get(ctx, name)
	if err == nil {
		err = step(w)
	}
	if err != nil {
		return Workspace{}, err
	}
	w, _ = m.Get(ctx, name) // nothing, after a delete
	return w, nil
}

func (m *Manager) save(w Workspace) error {
	w.LastActive = time.Now().UTC()
	if err := m.table.Put(w); err != nil {
		return err
	}
	m.byName.Put(w.key(), w)
	return nil
}

// Create starts a sandbox under a name.
func (m *Manager) Create(ctx context.Context, name, tag string, limits cgroup.Limits) (Workspace, error) {
	if label.CheckTag(name) != nil {
		return Workspace{}, errdefs.Invalid.Errorf("the name %.80q is not 1 to 64 letters, digits, hyphens and underscores", name)
	}
	done, err := m.claim(ctx, name)
	if err != nil {
		return Workspace{}, err
	}
	defer done()
	if _, err := m.Get(ctx, name); err == nil {
		return Workspace{}, errdefs.Conflict.Errorf("workspace %s already exists", name)
	}
	if err := m.start(ctx, Workspace{ID: ident.New("ws"), Name: name, Tenant: tenant.Caller(ctx), SourceTag: tag, CreatedAt: time.Now().UTC(), Limits: limits}, sandbox.Request{}); err != nil {
		return Workspace{}, err
	}
	return m.Get(ctx, name)
}

func (m *Manager) start(ctx context.Context, w Workspace, request sandbox.Request) error {
	request.Count, request.Limits, request.Pinned = 1, w.Limits, true
	started, err := m.sandboxes.Spawn(ctx, cmp.Or(w.StateTag, w.SourceTag), request)
	if err != nil {
		return err
	}
	w.Sandbox = started[0].ID
	if err := m.save(w); err != nil {
		return errors.Join(err, m.sandboxes.Kill(ctx, w.Sandbox))
	}
	return nil
}

// stateTag stays within a tag's length for the longest names.
func stateTag(name string) string {
	if tag := "ws-" + name + "-state"; label.CheckTag(tag) == nil {
		return tag
	}
	return fmt.Sprintf("ws-%.44s-%.4x-state", name, sha256.Sum256([]byte(name)))
}

// Suspend saves the workspace's sandbox as a snapshot, and kills it.
func (m *Manager) Suspend(ctx context.Context, name string) (Workspace, error) {
	return m.change(ctx, name, func(w Workspace) error {
		if w.Status != Running {
			return errdefs.Invalid.Errorf("workspace %s is not running", name)
		}
		// Paused first, so that it does no more work than is saved.
		paused, err := m.sandboxes.Pause(ctx, w.Sandbox)
		if err != nil {
			return err
		}
		ctx, live := context.WithoutCancel(ctx), w.Sandbox
		saved, err := m.sandboxes.Branch(ctx, live, sandbox.BranchRequest{Tag: stateTag(name), Replace: w.StateTag != ""})
		if err != nil {
			return err
		}
		w.Sandbox, w.StateTag, w.Egress = "", saved.Tag, paused.Egress
		if err := m.save(w); err != nil {
			return err
		}
		return m.sandboxes.Kill(ctx, live)
	})
}

// Resume starts a new sandbox from what was saved. A stale workspace's failed sandbox is left for its owner.
func (m *Manager) Resume(ctx context.Context, name string) (Workspace, error) {
	return m.change(ctx, name, func(w Workspace) error {
		if w.Status == Running {
			return errdefs.Invalid.Errorf("workspace %s is already running", name)
		}
		if failed, err := m.sandboxes.Get(ctx, w.Sandbox); err == nil {
			w.Egress = failed.Egress
		}
		return m.start(ctx, w, sandbox.Request{Inherited: w.Egress})
	})
}

// Delete also removes the workspace's sandbox and what was saved.
func (m *Manager) Delete(ctx context.Context, name string) error {
	_, err := m.change(ctx, name, func(w Workspace) error {
		if err := errors.Join(unlessMissing(m.sandboxes.Kill(ctx, w.Sandbox)), m.forgetState(ctx, w)); err != nil {
			return err
		}
		if err := m.table.Delete(w.key()); err != nil {
			return err
		}
		m.byName.Take(w.key())
		return nil
	})
	return err
}

// EraseOwned deletes all the caller's workspaces.
func (m *Manager) EraseOwned(ctx context.Context) (err error) {
	for _, w := range m.List(ctx) {
		err = errors.Join(err, m.Delete(ctx, w.Name))
	}
	return err
}

func (m *Manager) forgetState(ctx context.Context, w Workspace) error {
	if m.snapshots.Peek(ctx, w.StateTag) == nil { // a shared one of that name is not its own
		return nil
	}
	return unlessMissing(m.snapshots.Delete(ctx, w.StateTag, snapshot.Keep))
}

func unlessMissing(err error) error {
	if errors.Is(err, errdefs.NotFound) {
		return nil
	}
	return err
}
