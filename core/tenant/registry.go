package tenant

import (
	"cmp"
	"context"
	"maps"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// Tenant is what the store keeps of a customer.
type Tenant struct {
	Name      string    `json:"name"`
	CreatedAt time.Time `json:"created_at"`
	Settings
	Tokens []Token `json:"tokens"`
	// Deleting marks one whose belongings are not all erased yet. Its tokens no longer work.
	Deleting bool `json:"deleting,omitempty"`
}

// Settings are what the administrator grants a tenant.
type Settings struct {
	Quota Quota `json:"quota"`
	// Network bounds the policies of its sandboxes and builds.
	Network policy.Lists `json:"network,omitzero"`
}

// Quota bounds what a tenant has at once. nil is no limit.
type Quota struct {
	Sandboxes *int     `json:"sandboxes,omitempty"`
	MemoryMiB *int64   `json:"memory_mib,omitempty"`
	DiskMiB   *int64   `json:"disk_mib,omitempty"`
	CPU       *float64 `json:"cpu,omitempty"`
}

// Registry owns the tenants of one data directory. Its mu is taken last, so that it can be asked under any lock.
type Registry struct {
	table   store.Table[Tenant]
	erasers []func(context.Context) error
	// directory is nil outside a cluster.
	directory Directory

	// changing is held through each change of the store.
	changing sync.Mutex

	mu      sync.Mutex
	byName  map[string]*account
	byToken map[string]*Session
	// disk has the bytes that each tenant occupies.
	disk map[string]int64
}

type account struct {
	Tenant
	// calls are those in flight, which a deletion waits for.
	calls sync.WaitGroup
	// erasing is held through a deletion.
	erasing sync.Mutex
}

// Open reads the tenants.
func Open(s *store.Store) (*Registry, error) {
	r := &Registry{
		table:  store.NewTable(s, "tenants", func(t Tenant) string { return t.Name }),
		byName: map[string]*account{}, byToken: map[string]*Session{}, disk: map[string]int64{},
	}
	stored, err := r.table.All()
	for _, t := range stored {
		r.install(t)
	}
	return r, err
}

// install puts a stored record into effect.
func (r *Registry) install(t Tenant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.byName[t.Name]
	if a == nil {
		a = &account{}
		r.byName[t.Name] = a
	}
	r.replaceSessions(a, t.Tokens)
	a.Tenant = t
}

func (r *Registry) save(t Tenant) error {
	err := r.table.Put(t)
	if err == nil {
		r.install(t)
	}
	return err
}

// write replaces a tenant's record, which is nil if there is none, with what edit returns.
func (r *Registry) write(name string, edit func(*Tenant) (Tenant, error)) (written Tenant, err error) {
	checked := func(current *Tenant) (_ *Tenant, err error) {
		if written, err = edit(current); err == nil {
			err = written.Network.CheckHalf()
		}
		return new(written), err
	}
	if r.directory != nil {
		err = r.directory.Change(name, checked)
		return written, err
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	var current *Tenant
	if t, err := r.Get(name); err == nil {
		current = &t
	}
	if _, err := checked(current); err != nil {
		return Tenant{}, err
	}
	return written, r.save(written)
}

// Create adds a tenant, and returns its first token.
func (r *Registry) Create(name string, settings Settings) (Tenant, Issued, error) {
	if !namePattern.MatchString(name) {
		return Tenant{}, Issued{}, errdefs.Invalid.Errorf("the name %.80q is not 1 to 64 letters, digits, hyphens and underscores", name)
	}
	issued := newToken()
	t, err := r.write(name, func(current *Tenant) (Tenant, error) {
		if current != nil {
			return Tenant{}, errdefs.Conflict.Errorf("tenant %s already exists", name)
		}
		return Tenant{Name: name, CreatedAt: time.Now().UTC(), Settings: settings, Tokens: []Token{issued.Token}}, nil
	})
	return t, issued, err
}

func (r *Registry) amend(name string, edit func(*Tenant) error) (Tenant, error) {
	return r.write(name, func(current *Tenant) (t Tenant, err error) {
		if current == nil {
			return t, notFound(name)
		} else if t = *current; t.Deleting {
			return t, errdefs.Conflict.Errorf("tenant %s is being deleted", name)
		}
		err = edit(&t)
		return t, err
	})
}

// Update changes a tenant's settings.
func (r *Registry) Update(name string, edit func(*Settings)) (Tenant, error) {
	return r.amend(name, func(t *Tenant) error {
		edit(&t.Settings)
		return nil
	})
}

func (r *Registry) account(name string) (*account, Tenant, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.byName[name]; a != nil {
		return a, a.Tenant, nil
	}
	return nil, Tenant{}, notFound(name)
}

// Get describes one tenant.
func (r *Registry) Get(name string) (Tenant, error) {
	_, t, err := r.account(name)
	return t, err
}

// SettingsOf returns an owner's settings. The administrator's are empty, and one that is gone is granted nothing.
func (r *Registry) SettingsOf(owner string) Settings {
	if owner == Admin {
		return Settings{}
	}
	t, err := r.Get(owner)
	if err != nil || t.Deleting {
		return Settings{Quota{new(0), new(int64(0)), new(int64(0)), new(0.0)}, policy.Lists{Allow: []string{}}}
	}
	return t.Settings
}

// List returns the tenants by name.
func (r *Registry) List() (all []Tenant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for a := range maps.Values(r.byName) {
		all = append(all, a.Tenant)
	}
	slices.SortFunc(all, func(a, b Tenant) int { return cmp.Compare(a.Name, b.Name) })
	return all
}
