package snapshot

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"strings"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// Session is a snapshot under construction. It runs a VM only when a step has to be done.
type Session struct {
	// Report is told of each boot.
	Report func(line string)
	// Reservation is what its VMs run on, one after the other.
	Reservation *admission.Reservation
	// Started is told of each VM, and Egress is where their links lead.
	Started func(*vm.Instance)
	Egress  vm.Egress
	// Booted, if set, is done in a guest that was booted from the disk of the snapshot to build on.
	Booted Work

	builder *Builder
	// draft reserves the tag, and becomes the snapshot.
	draft   *draft
	machine vm.Machine
	// head is the last step or the snapshot to build on, or nil for a blank disk.
	head *Manifest
	// holds last until Close, since a VM may still read what compaction has replaced.
	holds []Ref
	vm    *vm.Instance
	// remaking means that the head's memory is of no use here.
	remaking bool
	warnings []string
}

// Work is done in a site's guest.
type Work func(context.Context, *guest.Client) error

// Step is work whose result is cached.
type Step struct {
	// Key says all that the result depends on, besides the machine and the steps before.
	Key string
	// DiskOnly is for the layers of an image, which come before all else. The guest is booted again after them.
	DiskOnly bool
	// Fresh does the work even if its result is cached.
	Fresh bool
	Work  Work
}

// Built is what a snapshot records of its build. The fields are as in a Manifest.
type Built struct {
	Inputs     string
	Recipe     recipe.Recipe
	Remakeable bool
}

// Begin reserves a tag. Close the site when done with it.
func (b *Builder) Begin(ctx context.Context, naming Naming) (*Session, error) {
	if err := label.CheckTag(naming.Tag); err != nil {
		return nil, err
	}
	d, err := b.Catalog.newDraft(ctx, naming)
	return &Session{builder: b, draft: d}, err
}

// SetBase says what to build on: a held snapshot, or with nil a blank disk.
func (s *Session) SetBase(machine vm.Machine, from *Manifest) {
	if s.machine, s.head = machine, from; from != nil {
		s.builder.Catalog.Retain(from.Ref())
		s.holds = append(s.holds, from.Ref())
	}
}

// Warn tells the log at once, and the summary at the end.
func (s *Session) Warn(text string) {
	s.warnings = append(s.warnings, text)
	s.Report("warning: " + text)
}

// LastStep returns the id of the last step that was finished or found, or "".
func (s *Session) LastStep() string {
	if s.head == nil || s.head.StepKey == "" {
		return ""
	}
	return s.head.ID
}

// stepVersion rises when the steps that are cached would come out otherwise today.
const stepVersion = 2

func (s *Session) keyOf(step Step) string {
	parent := ""
	if s.head != nil {
		parent = s.head.ID
	}
	// Memory belongs to one machine on one VMM. A disk fits wherever the layers have the same sizes.
	shape := fmt.Sprint(stepVersion, s.machine, platformOf(s.builder.Catalog.Backends))
	if step.DiskOnly {
		shape = fmt.Sprint(s.machine.MemoryMiB, s.machine.DiskMiB)
	}
	// Each owner has a cache of its own: a hit would tell of another's build, and could hand out what that one put there.
	return tenant.Key(s.draft.naming.Owner, fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", parent, shape, step.Key))))
}

// Do finds a step in the cache, or does it and caches it. Builds that come to one step together do it once.
func (s *Session) Do(ctx context.Context, step Step) (cached bool, err error) {
	key := s.keyOf(step)
	unlock, err := s.builder.busySteps.Lock(ctx, key)
	if err != nil {
		return false, err
	}
	defer unlock()
	if !step.Fresh {
		if found := s.builder.Catalog.takeStep(key); found != nil {
			s.advance(found)
			return true, s.stop(ctx)
		}
	}
	d, err := s.builder.Catalog.newDraft(ctx, Naming{})
	if err != nil {
		return false, err
	}
	defer d.close(ctx, nil)
	manifest, capture, err := s.workAndSave(ctx, d, step)
	if err != nil {
		return false, err
	}
	manifest.StepKey = key
	committed, err := d.commit(ctx, manifest, true)
	if err != nil {
		return false, err
	}
	s.advance(committed)
	return false, capture.Committed(ctx, committed.Layers)
}

func (s *Session) advance(held *Manifest) { s.head, s.holds = held, append(s.holds, held.Ref()) }

// Finish does the last work, and gives the result the tag.
func (s *Session) Finish(ctx context.Context, built Built, defaults recipe.Defaults, work Work) (Summary, error) {
	manifest, _, err := s.workAndSave(ctx, s.draft, Step{Work: work})
	// The VM goes first, so that a failure leaves no tag.
	if err := errors.Join(err, s.stop(ctx)); err != nil {
		return Summary{}, err
	}
	manifest.Inputs, manifest.Recipe, manifest.Remakeable, manifest.Defaults = built.Inputs, built.Recipe, built.Remakeable, defaults
	summary, err := s.draft.publish(ctx, manifest)
	summary.Warning = strings.Join(s.warnings, "; ")
	return summary, err
}

// Close ends the VM, and discards what nothing keeps.
func (s *Session) Close(ctx context.Context) error {
	err := s.stop(ctx)
	s.draft.close(ctx, nil)
	s.builder.Catalog.Release(ctx, s.holds...)
	return err
}
