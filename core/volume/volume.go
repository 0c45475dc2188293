// Package volume keeps shared volumes: named directories that any number of
// sandboxes mount, and that outlive them. Every path is opened through an os.Root.
//
// Lock order: the Manager's mu, then a directory's. Neither is held while a guest is waited for.
package volume

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

const volumesDir, draftsDir, journalsDir = "volumes", "drafts", "journals"

var namePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$`)

// Record is what the store keeps of a volume.
type Record struct {
	ID        string    `json:"id"`
	Name      string    `json:"name"`
	Tenant    string    `json:"tenant,omitempty"`
	CreatedAt time.Time `json:"created_at"`
}

// Records is the store's table of volumes.
func Records(s *store.Store) store.Table[Record] {
	return store.NewTable(s, "volumes", func(r Record) string { return r.ID })
}

// Check says so if the volume's directory is gone.
func (r Record) Check(dataDir string) error {
	_, err := os.Stat(filepath.Join(dataDir, volumesDir, r.ID))
	return err
}

// Status is a record with what is true of it at the moment.
type Status struct {
	Record
	// Bytes is what it counts against its limit and its tenant's quota.
	Bytes int64
	// Sandboxes are those that mount it.
	Sandboxes []string
}

// Parts are what a Manager works with.
type Parts struct {
	DataDir string
	Store   *store.Store
	Tenants *tenant.Registry
	Limits  config.Limits
}

// Manager owns the volumes of one data directory.
type Manager struct {
	parts   Parts
	records store.Table[Record]
	// started is closed once every sandbox has its locks back.
	started chan struct{}

	mu sync.Mutex
	// named has the volumes by tenant.Key, and directories has those and the host directories in use by Mount.source.
	named, directories map[string]*directory
	sessions           map[string]*session
}

// Open measures the volumes, and removes what belongs to none. Call Start once the sandboxes are known.
func Open(parts Parts) (*Manager, error) {
	m := &Manager{
		parts: parts, records: Records(parts.Store),
		started: make(chan struct{}), named: map[string]*directory{}, directories: map[string]*directory{}, sessions: map[string]*session{},
	}
	records, err := m.records.All()
	if err != nil {
		return nil, err
	}
	for _, record := range records {
		f := m.newDir(record)
		f.measure()
		m.named[tenant.Key(record.Tenant, record.Name)], m.directories[record.ID] = f, f
	}
	return m, sweep(m.path(), func(name string) bool { return name == journalsDir || m.directories[name] != nil })
}

func sweep(dir string, keep func(name string) bool) error {
	names, err := fsutil.Names(dir)
	for _, name := range slices.DeleteFunc(names, keep) {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
	}
	return err
}

func (m *Manager) path(names ...string) string {
	return filepath.Join(m.parts.DataDir, volumesDir, filepath.Join(names...))
}

func (m *Manager) newDir(record Record) *directory {
	return &directory{Record: record, dir: m.path(record.ID), tenants: m.parts.Tenants, limit: m.parts.Limits.VolumeBytes, open: map[uint64]int{}}
}

// Create makes an empty volume.
func (m *Manager) Create(ctx context.Context, name string) (Status, error) {
	return m.create(ctx, name, func(*tree) error { return nil })
}

// Clone makes a volume that is a copy of another. What is written meanwhile may or may not be in it.
func (m *Manager) Clone(ctx context.Context, source, name string) (status Status, err error) {
	err = m.Use(ctx, source, func(files Files) error {
		status, err = m.create(ctx, name, func(clone *tree) error { return files.copyTo(ctx, Files{clone, files.drafts}) })
		return err
	})
	return status, err
}

// create gives a volume its name only once it is filled.
func (m *Manager) create(ctx context.Context, name string, fill func(*tree) error) (_ Status, err error) {
	if !namePattern.MatchString(name) {
		return Status{}, errdefs.Invalid.Errorf("the name %.80q is not 1 to 64 letters, digits, hyphens, dots and underscores that start with a letter or digit", name)
	}
	taken := errdefs.Conflict.Errorf("volume %s exists already", name)
	if _, err := m.Get(ctx, name); err == nil {
		return Status{}, taken
	}
	f := m.newDir(Record{ID: ident.New("vol"), Name: name, Tenant: tenant.Caller(ctx), CreatedAt: time.Now().UTC()})
	defer func() {
		if err != nil {
			err = errors.Join(err, f.erase())
		}
	}()
	if err := errors.Join(os.MkdirAll(f.dir, 0o700), os.Chmod(f.dir, dirMode), fsutil.Sync(m.path())); err != nil {
		return Status{}, err
	}
	if err := f.locked(func() error { return f.grow(entryCost) }); err != nil {
		return Status{}, err
	}
	t, err := f.openTree()
	if err != nil {
		return Status{}, err
	}
	defer t.root.Close()
	if err := fill(t); err != nil {
		return Status{}, err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	key := tenant.Key(f.Tenant, name)
	if m.named[key] != nil {
		return Status{}, taken
	}
	if err := m.records.Put(f.Record); err != nil {
		return Status{}, err
	}
	m.named[key], m.directories[f.ID] = f, f
	return f.status(), nil
}

func (m *Manager) find(owner, name string) (*directory, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if f := m.named[tenant.Key(owner, name)]; f != nil && f.Tenant == owner {
		return f, nil
	}
	return nil, notFound(name)
}

func notFound(name string) error { return errdefs.NotFound.Errorf("volume %.80s not found", name) }

// Get describes one of the caller's volumes.
func (m *Manager) Get(ctx context.Context, name string) (Status, error) {
	f, err := m.find(tenant.Caller(ctx), name)
	if err != nil {
		return Status{}, err
	}
	return f.status(), nil
}

// List describes the caller's volumes, by name.
func (m *Manager) List(ctx context.Context) (statuses []Status) {
	m.mu.Lock()
	named := slices.Collect(maps.Values(m.named))
	m.mu.Unlock()
	for _, f := range named {
		if f.Tenant == tenant.Caller(ctx) {
			statuses = append(statuses, f.status())
		}
	}
	slices.SortFunc(statuses, func(a, b Status) int { return cmp.Compare(a.Name, b.Name) })
	return statuses
}

// Delete erases a volume that no sandbox mounts.
func (m *Manager) Delete(ctx context.Context, name string) error {
	f, err := m.find(tenant.Caller(ctx), name)
	if err == nil {
		err = m.forget(f)
	}
	if err != nil {
		return err
	}
	return f.erase()
}

func (m *Manager) forget(f *directory) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.directories[f.ID] != f {
		return notFound(f.Name)
	} else if f.holds > 0 {
		users := append(f.status().Sandboxes, "that is starting")
		return errdefs.Conflict.Errorf("volume %s is mounted by sandbox %s: kill the sandboxes that mount it first", f.Name, users[0])
	}
	// The record goes first: what a crash leaves after that belongs to nobody, and is swept.
	if err := m.records.Delete(f.ID); err != nil {
		return err
	}
	delete(m.named, tenant.Key(f.Tenant, f.Name))
	delete(m.directories, f.ID)
	return nil
}

// Erase deletes all the caller's volumes.
func (m *Manager) Erase(ctx context.Context) (err error) {
	for _, status := range m.List(ctx) {
		if failure := m.Delete(ctx, status.Name); !errors.Is(failure, errdefs.NotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// Directories returns where each volume of any owner has its files.
func (m *Manager) Directories() map[Record]string {
	m.mu.Lock()
	defer m.mu.Unlock()
	directories := map[Record]string{}
	for _, f := range m.named {
		directories[f.Record] = m.path(f.ID)
	}
	return directories
}
