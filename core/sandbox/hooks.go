package sandbox

import (
	"context"

	"github.com/forkd/forkd/core/snapshot"
)

// Hooks let a feature follow the sandboxes' lives without this package knowing of it. Each may be nil.
type Hooks struct {
	// Added follows a spawn, a fork, or the recovery of a sandbox. No lock is held.
	Added func(s *Sandbox)
	// Recovered is called once, when all the last daemon's sandboxes have been added.
	Recovered func(ctx context.Context)
	// Changed follows each change of the record or the VM. The record is still locked, so it must not wait for a guest.
	Changed func(s *Sandbox, before Record)
	// Forking fills in a feature's part of the record that the children of a fork start with.
	Forking func(source *Sandbox, child *Record)
	// Branching is called before a sandbox is saved under a tag, and what it returns after that has succeeded.
	Branching func(s *Sandbox, tag string) (saved func())
	// RolledBack follows a rollback to a tag.
	RolledBack func(ctx context.Context, s *Sandbox, tag string)
	// Removed erases what a feature keeps for a sandbox. After an error it is called again.
	Removed func(ctx context.Context, s *Sandbox) error
}

// Delegates are the questions that the Manager leaves to one other package. New gives each a plain answer, which can be replaced before Recover.
type Delegates struct {
	// NewID names a sandbox.
	NewID func() string
	// Claim comes before a sandbox is edited, woken or killed, and can refuse that.
	Claim func(ctx context.Context, e *Editor) error
	// Fetch comes before a paused sandbox's snapshots are needed.
	Fetch func(ctx context.Context, s *Sandbox) error
	// Missing may say why a sandbox is not here, in place of a plain "not found". beside is the other one in a call that needs two.
	Missing func(ctx context.Context, id, beside string) error
	// TakeWarm hands over up to count warm VMs of a snapshot, for sandboxes like the record.
	TakeWarm func(of *snapshot.Manifest, like Record, count int) []WarmVM
}

// Register adds a feature's hooks. Call it before Recover.
func (m *Manager) Register(hooks Hooks) { m.hooks = append(m.hooks, hooks) }

// Attachment is a feature's own state for each sandbox. It is made at its first use, and lasts as long as the Sandbox.
type Attachment[T any] struct {
	// New may be nil for a type whose zero value is ready.
	New func(s *Sandbox) *T
}

// Of returns the state for one sandbox.
func (a *Attachment[T]) Of(s *Sandbox) *T {
	found, ok := s.attachments.Load(a)
	if !ok && a.New != nil {
		found, _ = s.attachments.LoadOrStore(a, a.New(s))
	} else if !ok {
		found, _ = s.attachments.LoadOrStore(a, new(T))
	}
	return found.(*T)
}
