package selffork

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox"
)

func keepResult(ctx context.Context, s *sandbox.Sandbox, given *wire.ChildResult) error {
	result := &sandbox.Result{Value: given.GetValue(), Error: strings.Clone(given.GetError())}
	if len(result.Value) > wire.MaxItemBytes || len(result.Error) > maxErrorBytes || (len(result.Value) > 0 && !json.Valid(result.Value)) {
		result = &sandbox.Result{Error: "its result is too large, or not JSON"}
	}
	if family := s.Record().Family; family.Head == "" || family.Result != nil {
		return nil
	}
	return s.Edit(ctx, func(record *sandbox.Record) error {
		record.Family.Result = cmp.Or(record.Family.Result, result)
		return nil
	})
}

// awaitChildren also returns those that are to be killed once the guest has the answer.
func (svc *Service) awaitChildren(ctx context.Context, id string, wait *wire.Wait) (answer *wire.Answer, spent []string, err error) {
	if len(wait.GetChildren()) > wire.MaxChildren {
		return nil, nil, errdefs.Invalid.Errorf("a wait is for at most %d children", wire.MaxChildren)
	}
	patience := ctx
	if millis := wait.GetTimeoutMillis(); millis > 0 {
		var cancel context.CancelFunc
		patience, cancel = context.WithTimeout(ctx, time.Duration(millis)*time.Millisecond)
		defer cancel()
	}
	if err := svc.wakeChildren(patience, id, wait.GetChildren()); err != nil && patience.Err() == nil {
		return nil, nil, err
	}
	answer = &wire.Answer{}
	for _, childID := range wait.GetChildren() {
		result := sandbox.Result{Error: "it was killed, or is not this sandbox's child"}
		if child := svc.m.Lookup(childID); child != nil {
			if record := child.Record(); record.IsChildOf(id) {
				select {
				case <-svc.members.Of(child).settled.Done():
				case <-patience.Done():
				}
				result, spent = resultOf(child), append(spent, childID)
			}
		}
		answer.Results = append(answer.Results, &wire.ChildResult{Id: childID, Value: result.Value, Error: strings.ToValidUTF8(result.Error, "")})
	}
	return answer, spent, context.Cause(ctx)
}

// wakeChildren is for those that were paused along with their parent, and would never finish.
func (svc *Service) wakeChildren(ctx context.Context, id string, children []string) error {
	for _, childID := range children {
		for !svc.m.Has(childID) && svc.InTransit(id, childID) { // a family moves one by one
			if err := ctxutil.Sleep(ctx, time.Second); err != nil {
				return err
			}
		}
		if record, err := svc.m.Record(ctx, childID); err != nil || !record.IsChildOf(id) || record.State != sandbox.Paused || record.Family.Result != nil {
			continue
		} else if _, err := svc.m.Resume(ctx, childID, sandbox.ResumeOptions{}); err != nil && !svc.m.Has(childID) { // it was killed, or has moved
			return svc.wakeChildren(ctx, id, children)
		} else if err != nil && !errors.Is(err, errdefs.NotFound) {
			return fmt.Errorf("waking the child %s: %w", childID, err)
		}
	}
	return nil
}

func resultOf(s *sandbox.Sandbox) sandbox.Result {
	switch record := s.Record(); {
	case record.Family.Result != nil:
		return *record.Family.Result
	case s.WasKilled():
		return sandbox.Result{Error: "it was killed"}
	case record.State == sandbox.Failed:
		return sandbox.Result{Error: fmt.Sprintf("its VM has failed: %.1000s", record.Reason)}
	}
	return sandbox.Result{Error: "it had not finished when the wait timed out"}
}
