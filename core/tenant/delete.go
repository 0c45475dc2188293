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
	a, _, err := r.account(name)
	if err != nil {
		return err
	}
	a.erasing.Lock()
	defer a.erasing.Unlock()
	if current, t, _ := r.account(name); current != a { // another call has seen it through
		return nil
	} else if !t.Deleting {
		_, err := r.amend(name, func(t *Tenant) error {
			t.Deleting, t.Tokens = true, nil
			return nil
		})
		if err != nil {
			return err
		}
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
			err = errors.Join(err, r.Delete(ctx, t.Name))
		}
	}
	return err
}
