package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	// DefaultConcurrency is how many attempts run at once.
	DefaultConcurrency = 8
	explorationLease   = 30 * time.Second
)

// Exploration tries several things, each in a tentative fork of one sandbox.
type Exploration struct {
	Count int
	// Try works in a child. Its output is kept even if it fails.
	Try func(ctx context.Context, index int, child string) (score float64, output string, err error)
	// Concurrency is DefaultConcurrency if it is 0.
	Concurrency int
	// Timeout is for each attempt. 0 is none.
	Timeout time.Duration
	// GoodEnough is a score that stops the other attempts.
	GoodEnough *float64
	// Children are the options of the forks.
	Children api.ChildOptions
	// Tag is the snapshot to start from if no sandbox is given.
	Tag string
	// Prepare, if set, works once in a copy of the sandbox, which all attempts then start from.
	Prepare func(ctx context.Context, id string) error
	// DiscardWinner leaves the sandbox as it was, and KeepOutbox releases nothing that the winner has queued.
	DiscardWinner, KeepOutbox bool
}

// Attempt is what came of one try.
type Attempt struct {
	Index int `json:"index"`
	// Outcome is scored, failed, timed_out, or stopped because another was good enough.
	Outcome    string   `json:"outcome"`
	Score      *float64 `json:"score"`
	Output     string   `json:"output"`
	Error      string   `json:"error,omitempty"`
	DurationMS float64  `json:"duration_ms"`
}

// Explored is the result of an exploration.
type Explored struct {
	// Winner is the index of the highest score, or of the first of those. It is nil if all failed.
	Winner   *int      `json:"winner"`
	Attempts []Attempt `json:"attempts"`
	// Outbox is what the winner had queued, as it was released.
	Outbox []api.OutboxItem `json:"outbox,omitempty"`
}

var errGoodEnough, errTimedOut = errors.New("another attempt was good enough"), errors.New("it ran out of time")

type explorer struct {
	client *Client
	Exploration

	// alive are the children whose leases are renewed.
	alive keyed.Table[bool]

	mu     sync.Mutex
	result Explored
	best   string
}

// Explore has the sandbox become the child with the best score, under its own id. No child is left, even if the caller dies.
func (c *Client) Explore(ctx context.Context, id string, exploration Exploration) (Explored, error) {
	if exploration.Count < 1 || exploration.Concurrency < 0 {
		return Explored{}, errdefs.Invalid.Errorf("an exploration needs at least one attempt, and a concurrency of at least 1")
	}
	e := &explorer{client: c, Exploration: exploration, result: Explored{Attempts: make([]Attempt, exploration.Count)}}
	renewing, stop := context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	go e.renewLeases(renewing)
	defer func() { e.discard(ctx, e.children()...) }()

	childFor, err := e.startingPoint(ctx, id)
	if err != nil {
		return Explored{}, err
	}
	trying, enough := context.WithCancelCause(ctx)
	defer enough(nil)
	var group errgroup.Group
	group.SetLimit(e.concurrency())
	for index := range e.Count {
		group.Go(func() error {
			attempt, child := e.attempt(trying, index, childFor)
			if attempt.Score != nil && e.GoodEnough != nil && *attempt.Score >= *e.GoodEnough {
				enough(errGoodEnough)
			}
			e.discard(ctx, e.judge(attempt, child))
			return nil
		})
	}
	_ = group.Wait()
	if err = context.Cause(ctx); err == nil && e.best != "" {
		err = e.crown(ctx, id)
	}
	return e.result, err
}

// crown releases the winner's outbox through the sandbox, or through the winner if there is none.
// A tentative sandbox releases nothing, since it has yet to win itself.
func (e *explorer) crown(ctx context.Context, id string) (err error) {
	var sandbox api.Sandbox
	release := api.ReleaseRequest{From: e.best}
	if id != "" && e.DiscardWinner {
		sandbox, err = e.client.Sandbox(ctx, id)
	} else if id != "" {
		if sandbox, err = e.client.Adopt(ctx, id, e.best); err == nil {
			e.alive.Take(e.best)
		}
		release.From = ""
	}
	if err == nil && !e.KeepOutbox && !sandbox.Tentative {
		e.result.Outbox, err = e.client.ReleaseOutbox(ctx, cmp.Or(id, e.best), release)
	}
	return err
}

func (e *explorer) concurrency() int { return cmp.Or(e.Concurrency, DefaultConcurrency) }

// startingPoint gives all attempts the same instant. Those that must wait their turn fork a copy that is paused at it.
func (e *explorer) startingPoint(ctx context.Context, id string) (childFor func(index int) (string, error), err error) {
	allAtOnce := e.Count <= e.concurrency()
	if !allAtOnce || e.Prepare != nil {
		if id, err = e.forkOne(ctx, id); err == nil && e.Prepare != nil {
			err = e.Prepare(ctx, id)
		}
		if err != nil {
			return nil, err
		}
	}
	if allAtOnce {
		children, err := e.fork(ctx, id, e.Count)
		return func(index int) (string, error) { return children[index], nil }, err
	}
	_, err = e.client.Pause(ctx, id)
	return func(int) (string, error) { return e.forkOne(ctx, id) }, err
}

func (e *explorer) forkOne(ctx context.Context, id string) (string, error) {
	children, err := e.fork(ctx, id, 1)
	if err != nil {
		return "", err
	}
	return children[0], nil
}

func (e *explorer) fork(ctx context.Context, id string, count int) (ids []string, err error) {
	options := e.Children
	options.N, options.Tentative, options.LeaseSecs = &count, true, cmp.Or(options.LeaseSecs, new(explorationLease.Seconds()))
	var children []api.Sandbox
	if id == "" {
		children, err = e.client.Spawn(ctx, api.SpawnRequest{SnapshotTag: e.Tag, ChildOptions: options})
	} else {
		children, err = e.client.Fork(ctx, id, options)
	}
	for _, child := range children {
		e.alive.Put(child.ID, true)
		ids = append(ids, child.ID)
	}
	return ids, err
}

func (e *explorer) attempt(ctx context.Context, index int, childFor func(int) (string, error)) (attempt Attempt, child string) {
	attempt = Attempt{Index: index, Outcome: "scored"}
	var score float64
	err := context.Cause(ctx)
	if err == nil {
		child, err = childFor(index)
	}
	if e.Timeout > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeoutCause(ctx, e.Timeout, errTimedOut)
		defer cancel()
	}
	if began := time.Now(); err == nil {
		score, attempt.Output, err = e.Try(ctx, index, child)
		attempt.DurationMS = float64(time.Since(began).Microseconds()) / 1000
	}
	switch cause := context.Cause(ctx); {
	case err == nil && !math.IsNaN(score) && !math.IsInf(score, 0):
		attempt.Score = &score
	case err == nil:
		attempt.Outcome, attempt.Error = "failed", fmt.Sprintf("the score is %v", score)
	case errors.Is(cause, errTimedOut):
		attempt.Outcome, attempt.Error = "timed_out", fmt.Sprintf("it was stopped after %s", e.Timeout)
	case cause != nil:
		attempt.Outcome, attempt.Error = "stopped", cause.Error()
	default:
		attempt.Outcome, attempt.Error = "failed", err.Error()
	}
	return attempt, child
}

// judge returns the child that can no longer win, if there is one.
func (e *explorer) judge(attempt Attempt, child string) (loser string) {
	e.mu.Lock()
	defer e.mu.Unlock()
	if e.result.Attempts[attempt.Index] = attempt; attempt.Score == nil {
		return child
	}
	if winner := e.result.Winner; winner != nil && cmp.Or(cmp.Compare(*attempt.Score, *e.result.Attempts[*winner].Score), *winner-attempt.Index) < 0 {
		return child
	}
	loser, e.best, e.result.Winner = e.best, child, &attempt.Index
	return loser
}

func (e *explorer) children() []string { return slices.Collect(maps.Keys(e.alive.All())) }

// discard leaves a child that it cannot kill to its lease.
func (e *explorer) discard(ctx context.Context, children ...string) {
	for _, child := range children {
		if child != "" {
			_ = e.client.Kill(context.WithoutCancel(ctx), child)
			e.alive.Take(child)
		}
	}
}

func (e *explorer) renewLeases(ctx context.Context) {
	lease := explorationLease
	if given := e.Children.LeaseSecs; given != nil && *given > 0 {
		lease = time.Duration(*given * float64(time.Second))
	}
	for ctxutil.Sleep(ctx, lease/4) == nil {
		_, _ = e.client.Renew(ctx, e.children()...) // there are more rounds before a lease lapses
	}
}
