package history

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
)

// Begin records a step, after its checkpoint if the sandbox takes those. A call that is sent again is the step that it was.
func (svc *Service) Begin(ctx context.Context, s *sandbox.Sandbox, entry Entry) (index int, err error) {
	log := svc.Of(s)
	if index, _ := log.Recent(entry.Job); index != 0 {
		return index, nil
	} else if s.Record().Checkpoints == 0 {
		entry.Index = log.Reserve()
		log.Begin(entry)
		return entry.Index, nil
	}
	err = s.Operate(ctx, func(ctx context.Context, op *sandbox.Operation) error {
		entry.Index = log.Reserve()
		entry.Checkpoint = fmt.Sprintf("checkpoint-%s-%d", s.ID, entry.Index)
		log.Sync()
		// Replace, since a daemon that died before it had recorded the step has left the tag.
		if err := op.SaveAs(ctx, snapshot.Naming{Tag: entry.Checkpoint, Checkpoint: true, Replace: true}); err != nil {
			return fmt.Errorf("nothing was run, since the checkpoint before it failed (set checkpoints to false to go on without): %w", err)
		}
		log.Begin(entry)
		svc.thin(ctx, s)
		return nil
	})
	return entry.Index, err
}

// Step records, from beginning to end, something that forkd itself does to a guest.
func (svc *Service) Step(ctx context.Context, s *sandbox.Sandbox, entry Entry, act func() error) error {
	index, err := svc.Begin(ctx, s, entry)
	if err != nil {
		return err
	}
	began, outcome := time.Now(), Outcome{ExitCode: new(0)}
	if err = act(); err != nil {
		outcome.ExitCode, outcome.Error = nil, err.Error()
	}
	outcome.Duration = time.Since(began)
	svc.Of(s).End(index, outcome)
	return err
}

// OutcomeOf describes a job's exit. raised is the text of its exception, if it had one.
func OutcomeOf(exit *wire.Exit, raised []byte) Outcome {
	return Outcome{
		ExitCode: new(guest.ExitCode(exit)), TimedOut: exit.GetTimedOut(), Duration: time.Duration(exit.GetDurationMicros()) * time.Microsecond,
		Error: cmp.Or(exit.GetFailure(), string(raised[:min(len(raised), MaxText+1)])),
	}
}
