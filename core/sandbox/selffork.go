package sandbox

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const maxErrorBytes = 4 << 10

// Family is a sandbox's part in forks from inside.
type Family struct {
	// Limit is how many descendants the head of a family may ever have, and Used how many it has had.
	Limit int `json:"limit"`
	Used  int `json:"used,omitempty"`
	// Head and the rest are set for a child that its parent's guest asked for.
	Head  string `json:"head,omitempty"`
	Ask   uint64 `json:"ask,omitempty"`
	Index int    `json:"index,omitempty"`
	// Result is set once the child has given it.
	Result *Result `json:"result,omitempty"`
}

// Result is what a child came to.
type Result struct {
	// Value is JSON.
	Value []byte `json:"value,omitempty"`
	Error string `json:"error,omitempty"`
}

func (r Record) isChildOf(id string) bool { return r.Family.Head != "" && r.ForkedFrom == id }

// goesWith reports whether a sandbox is killed when another is.
func (m *Manager) goesWith(ctx context.Context, record Record, other string) bool {
	for record.Family.Head != "" && !record.isChildOf(other) {
		parent, err := m.find(ctx, record.ForkedFrom)
		if err != nil {
			return false
		}
		record, _ = parent.current()
	}
	return record.isChildOf(other)
}

// childrenOf returns those that a guest asked for, in the order of their indexes.
func (m *Manager) childrenOf(id string) (children []Record) {
	for _, s := range m.all() {
		if record, _ := s.current(); record.isChildOf(id) {
			children = append(children, record)
		}
	}
	slices.SortFunc(children, func(a, b Record) int { return cmp.Compare(a.Family.Index, b.Family.Index) })
	return children
}

// killAll may be called with a parent's change held.
func (m *Manager) killAll(ctx context.Context, records []Record) (err error) {
	for _, record := range records {
		if failure := m.Kill(context.WithoutCancel(ctx), record.ID); !errors.Is(failure, errdefs.NotFound) {
			err = errors.Join(err, failure)
		}
	}
	return err
}

// forkFromInside answers the parent, and each child, whose guest has the same ask. It is safe to repeat.
func (m *Manager) forkFromInside(ctx context.Context, s *sandbox, ask uint64, count int) (*wire.Answer, error) {
	record, _ := s.current()
	if record.Family.Ask == ask {
		return &wire.Answer{Index: uint32(record.Family.Index)}, nil
	}
	s.forking.Lock()
	defer s.forking.Unlock()
	born := func() *wire.Answer {
		answer := &wire.Answer{}
		for _, child := range m.childrenOf(record.ID) {
			if child.Family.Ask == ask {
				answer.Children = append(answer.Children, child.ID)
			}
		}
		return answer
	}
	if earlier := born(); len(earlier.GetChildren()) > 0 {
		return earlier, nil
	}
	head := cmp.Or(record.Family.Head, record.ID)
	if err := m.charge(ctx, head, count); err != nil {
		return nil, err
	}
	// A child that only computes would look idle.
	spec := Spec{Count: count, Pinned: record.Pinned, Settings: Settings{IdlePause: new(time.Duration)}, birth: &Family{Limit: record.Family.Limit, Head: head, Ask: ask}}
	if _, err := m.Fork(ctx, record.ID, spec); err != nil {
		return nil, errors.Join(err, m.charge(context.WithoutCancel(ctx), head, -count))
	} else if s.wasKilled() {
		return nil, errors.Join(context.Cause(s.life), m.killAll(ctx, m.childrenOf(record.ID)))
	}
	return born(), nil
}

// charge comes before the fork, so a crash can waste part of the limit but never pass it.
func (m *Manager) charge(ctx context.Context, head string, count int) error {
	_, err := m.change(ctx, head, func(s *sandbox) error {
		if record, _ := s.current(); record.Family.Used+count > record.Family.Limit {
			return errdefs.OverQuota.Errorf("self_fork_limit is %d, and this sandbox's family has used %d of it, which leaves no room for %d more",
				record.Family.Limit, record.Family.Used, count)
		}
		return m.amend(s, func(record *Record) { record.Family.Used += count })
	})
	return err
}

func (m *Manager) keepResult(ctx context.Context, id string, given *wire.ChildResult) error {
	result := &Result{Value: given.GetValue(), Error: strings.Clone(given.GetError())}
	if len(result.Value) > wire.MaxItemBytes || len(result.Error) > maxErrorBytes || (len(result.Value) > 0 && !json.Valid(result.Value)) {
		result = &Result{Error: "its result is too large, or not JSON"}
	}
	_, err := m.change(ctx, id, func(s *sandbox) error {
		if record, _ := s.current(); record.Family.Head == "" || record.Family.Result != nil {
			return nil
		}
		return m.amend(s, func(record *Record) { record.Family.Result = result })
	})
	return err
}

// awaitChildren also returns those that are to be killed once the guest has the answer.
func (m *Manager) awaitChildren(ctx context.Context, id string, wait *wire.Wait) (answer *wire.Answer, spent []Record, err error) {
	if len(wait.GetChildren()) > wire.MaxChildren {
		return nil, nil, errdefs.Invalid.Errorf("a wait is for at most %d children", wire.MaxChildren)
	}
	patience := ctx
	if millis := wait.GetTimeoutMillis(); millis > 0 {
		var cancel context.CancelFunc
		patience, cancel = context.WithTimeout(ctx, time.Duration(millis)*time.Millisecond)
		defer cancel()
	}
	if err := m.wakeChildren(patience, id, wait.GetChildren()); err != nil && patience.Err() == nil {
		return nil, nil, err
	}
	answer = &wire.Answer{}
	for _, childID := range wait.GetChildren() {
		result := Result{Error: "it was killed, or is not this sandbox's child"}
		if child, _ := m.find(ctx, childID); child != nil {
			if record, _ := child.current(); record.isChildOf(id) {
				select {
				case <-child.settled.Done():
				case <-patience.Done():
				}
				result, spent = child.result(), append(spent, record)
			}
		}
		answer.Results = append(answer.Results, &wire.ChildResult{Id: childID, Value: result.Value, Error: strings.ToValidUTF8(result.Error, "")})
	}
	return answer, spent, context.Cause(ctx)
}

// wakeChildren is for those that were paused along with their parent, and would never finish.
func (m *Manager) wakeChildren(ctx context.Context, id string, children []string) error {
	for _, childID := range children {
		// A drain moves a family one by one.
		for m.parts.Fleet != nil && !m.Has(childID) && m.parts.Fleet.KeepsChild(id, childID) {
			select {
			case <-time.After(time.Second):
			case <-ctx.Done():
				return context.Cause(ctx)
			}
		}
		if record, err := m.Record(ctx, childID); err != nil || !record.isChildOf(id) || record.State != Paused || record.Family.Result != nil {
			continue
		} else if _, err := m.Resume(ctx, childID, nil); errors.Is(err, ErrMoved) {
			return m.wakeChildren(ctx, id, children)
		} else if err != nil && !errors.Is(err, errdefs.NotFound) {
			return fmt.Errorf("waking the child %s: %w", childID, err)
		}
	}
	return nil
}

func (s *sandbox) result() Result {
	switch record, _ := s.current(); {
	case record.Family.Result != nil:
		return *record.Family.Result
	case s.wasKilled():
		return Result{Error: "it was killed"}
	case record.State == Failed:
		return Result{Error: fmt.Sprintf("its VM has failed: %.1000s", record.Reason)}
	}
	return Result{Error: "it had not finished when the wait timed out"}
}

// killOrphans is for the children of a parent whose kill the last daemon did not see through.
func (m *Manager) killOrphans(ctx context.Context, records []Record) error {
	return m.killAll(ctx, slices.DeleteFunc(slices.Clone(records), func(record Record) bool {
		parent, _ := m.find(ctx, record.ForkedFrom)
		return record.Family.Head == "" || parent != nil || record.Keeping != "" // its parent may be on its way here
	}))
}
