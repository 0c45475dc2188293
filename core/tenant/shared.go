package tenant

import (
	"context"
	"reflect"

	"github.com/forkd/forkd/core/errdefs"
)

// Directory is a cluster's list of tenants, which each node mirrors in its Registry.
type Directory interface {
	// Change edits a record, which is nil if there is none, and returns once the nodes have mirrored it. edit may be called again.
	Change(name string, edit func(*Tenant) (*Tenant, error)) error
	// Erase removes what the cluster keeps for a tenant that is being deleted, and last its record.
	Erase(ctx context.Context, name string) error
	// DiskElsewhere is what the tenant occupies on the other nodes. It is called under any lock.
	DiskElsewhere(name string) int64
}

// Join makes the directory's records the true ones. Call it before all else.
func (r *Registry) Join(directory Directory) { r.directory = directory }

// Mirror makes a tenant what the directory says, or with nil erases it. Calls for one name must take turns.
func (r *Registry) Mirror(ctx context.Context, name string, t *Tenant) (changed bool, err error) {
	own, err := r.Get(name)
	isGone := t == nil || t.Deleting
	if err == nil && (isGone || own.Deleting || !own.CreatedAt.Equal(t.CreatedAt)) {
		if err := r.erase(ctx, name); err != nil {
			return false, err
		}
	}
	if isGone || reflect.DeepEqual(own, *t) {
		return false, nil
	}
	return true, r.save(*t)
}

func (r *Registry) deleteEverywhere(ctx context.Context, name string) error {
	err := r.directory.Change(name, func(t *Tenant) (*Tenant, error) {
		if t == nil {
			return nil, notFound(name)
		}
		return new(t.deleting()), nil
	})
	if err != nil {
		return err
	}
	return r.directory.Erase(ctx, name)
}

func (r *Registry) diskElsewhere(owner string) int64 {
	if r.directory == nil {
		return 0
	}
	return r.directory.DiskElsewhere(owner)
}

func notFound(name string) error { return errdefs.NotFound.Errorf("tenant %.80s not found", name) }
