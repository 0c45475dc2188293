package tenant

import (
	"context"
	"errors"
	"fmt"
	"slices"
)

// OnDelete registers, at start-up, what erases the belongings of the context's
// caller. Erasers run in the reverse order, and must be safe to repeat.
func (r *Registry) OnDelete(erase func(context.Context) error) { r.erasers = append(r.erasers, erase) }

// Delete revokes a tenant's tokens and erases all that it owns. After a failure it can be called again.
func (r *Registry) Delete(ctx context.Context, name string) error {
	if r.directory != nil {
		return r.deleteEverywhere(ctx, name)
	}
	return r.erase(ctx, name)
}

func (t Tenant) deleting() Tenant {
	t.Deleting, t.Tokens = true, nil
	return t
}

func (r *Registry) markDeleting(name string) error {
	r.changing.Lock()
	defer r.changing.Unlock()
	t, err := r.Get(name)
	if err != nil || t.Deleting {
		return err
	}
	return r.save(t.deleting())
}

// erase is Delete on this node.
func (r *Registry) erase(ctx context.Context, name string) error {
	a, _, err := r.account(name)
	if err != nil {
		return err
	}
	a.erasing.Lock()
	defer a.erasing.Unlock()
	if current, _, _ := r.account(name); current != a { // another call has seen it through
		return nil
	} else if err := r.markDeleting(name); err != nil {
		return err
	}
	a.calls.Wait()
	for _, erase := range slices.Backward(r.erasers) {
		if err := erase(As(context.WithoutCancel(ctx), name)); err != nil {
			return fmt.Errorf("erasing what tenant %s owns: %w", name, err)
		}
	}
	if err := r.table.Delete(name); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	delete(r.byName, name)
	return nil
}

// FinishDeletions completes those that the last daemon began.
func (r *Registry) FinishDeletions(ctx context.Context) (err error) {
	for _, t := range r.List() {
		if t.Deleting {
			err = errors.Join(err, r.erase(ctx, t.Name))
		}
	}
	return err
}
