package build

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync/atomic"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
)

// session is a snapshot under construction. It runs a VM only when a step has to be done.
type session struct {
	catalog  *snapshot.Catalog
	launcher *vm.Launcher
	log      *Log
	// draft reserves the tag, and becomes the snapshot.
	draft *snapshot.Draft
	// reservation is what its VMs run on, one after the other.
	reservation *admission.Reservation
	egress      vm.Egress
	// booted, if set, is done in each guest that is booted.
	booted work

	machine vm.Machine
	// head is the last step or the snapshot to build on, or nil for a blank disk.
	head *snapshot.Manifest
	// refs last until close, since a VM may still read what compaction has replaced.
	refs []snapshot.Ref
	vm   *vm.Instance
	// metered is the last VM that was started, for the disk meter.
	metered atomic.Pointer[vm.Instance]
	// remaking means that the base's memory is of no use here.
	remaking bool
	// agentOf is the snapshot whose agent the machine has, or nil for the current one.
	agentOf  *snapshot.Manifest
	warnings []string
}

// work is done in a session's guest.
type work func(context.Context, *guest.Client) error

// cachedStep is work whose result is cached.
type cachedStep struct {
	// title is empty for a step that users need not know of.
	title string
	// key says all that the result depends on, besides the machine and the steps before. identify, if set, finds out the rest.
	key      string
	identify func(context.Context) (string, error)
	// diskOnly keeps no memory. Such steps come before all others, and the guest is booted again after them.
	diskOnly bool
	// isContent means that doing it again could change nothing, as with an image's layer. fresh means that it must be done again.
	isContent, fresh bool
	// otherSteps are the last of the other stages that it takes files from.
	otherSteps []string
	// prepare, if set, comes before the work. It may use the session for another stage.
	prepare func(context.Context) error
	work    work
}

func (j *job) openSession(ctx context.Context, naming snapshot.Naming) (err error) {
	j.session = &session{catalog: j.service.catalog, launcher: j.service.options.Launcher, log: j.log}
	j.session.draft, err = j.service.catalog.NewDraft(ctx, naming, j.billing)
	return err
}

// setBase says what to build on: an acquired snapshot, or with nil a blank disk.
func (s *session) setBase(machine vm.Machine, from *snapshot.Manifest) {
	if s.machine, s.head = machine, nil; from == nil {
		return
	}
	s.catalog.Retain(from.Ref())
	if s.advance(from); from.Machine.Initramfs == machine.Initramfs && from.StepKey == "" {
		s.agentOf = from
	}
}

// position is where a session is.
type position struct {
	head    *snapshot.Manifest
	machine vm.Machine
	booted  work
}

func (s *session) position() position { return position{s.head, s.machine, s.booted} }

// moveTo takes a head that the session or its job has a reference to.
func (s *session) moveTo(ctx context.Context, to position) (err error) {
	if to.head != s.head || to.machine != s.machine {
		err = s.stop(ctx)
	}
	s.head, s.machine, s.booted = to.head, to.machine, to.booted
	return err
}

// warn tells the log at once, and the summary at the end.
func (s *session) warn(text string) {
	s.warnings = append(s.warnings, text)
	s.log.Line("warning: " + text)
}

// stepVersion rises when the steps that are cached would come out otherwise today.
const stepVersion = 2

func (s *session) keyOf(owner string, step cachedStep) string {
	parent := ""
	if s.head != nil {
		parent = s.head.ID
	}
	// Memory belongs to one machine on one VMM. A disk fits any machine that has its size.
	shape := fmt.Sprint(stepVersion, s.machine, s.catalog.Platform())
	if step.diskOnly {
		shape = fmt.Sprint(s.machine.DiskMiB)
	}
	// Each owner has a cache of its own: a hit would tell of another's build, and could hand out what that one put there.
	return tenant.Key(owner, fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q %q %q", parent, shape, step.key))))
}

// do does a step, and caches it under a key.
func (s *session) do(ctx context.Context, key string, step cachedStep) error {
	d, err := s.catalog.NewDraft(ctx, snapshot.Naming{}, snapshot.Charged)
	if err != nil {
		return err
	}
	defer d.Close(ctx, nil)
	manifest, capture, err := s.workAndSave(ctx, d, step)
	if err != nil {
		return err
	}
	manifest.StepKey, manifest.OtherSteps = key, step.otherSteps
	committed, err := d.Commit(ctx, manifest, true)
	if err != nil {
		return err
	}
	s.advance(committed)
	return capture.Committed(ctx, committed.Layers)
}

// advance takes over the reference to the new head.
func (s *session) advance(head *snapshot.Manifest) { s.head, s.refs = head, append(s.refs, head.Ref()) }

// finish does the last work, lets describe complete the manifest, and publishes the result.
func (s *session) finish(ctx context.Context, last work, describe func(*snapshot.Manifest)) (snapshot.Summary, error) {
	manifest, _, err := s.workAndSave(ctx, s.draft, cachedStep{work: last})
	// The VM goes first, so that a failure leaves no tag.
	if err := errors.Join(err, s.stop(ctx)); err != nil {
		return snapshot.Summary{}, err
	}
	describe(&manifest)
	summary, err := s.draft.Publish(ctx, manifest)
	summary.Warning = strings.Join(s.warnings, "; ")
	return summary, err
}

// close ends the VM, and discards what nothing keeps.
func (s *session) close(ctx context.Context) {
	if err := s.stop(ctx); err != nil {
		slog.Warn("ending a build's VM", "error", err)
	}
	s.draft.Close(ctx, nil)
	s.catalog.Release(ctx, s.refs...)
}
