package cli

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// lineage is a sandbox with its history and its forks.
type lineage struct {
	Sandbox api.Sandbox        `json:"sandbox"`
	History []api.HistoryEntry `json:"history"`
	Forks   []*lineage         `json:"forks"`
}

// lineagesOf returns that of one sandbox, or without an id those of all whose source is gone or that have none.
func lineagesOf(ctx context.Context, daemon connection, args []string) ([]*lineage, error) {
	id := strings.Join(args, "")
	sandboxes, err := daemon.Sandboxes(ctx)
	if err != nil {
		return nil, err
	}
	byID, roots := map[string]*lineage{}, []*lineage{}
	for _, sandbox := range sandboxes {
		byID[sandbox.ID] = &lineage{Sandbox: sandbox, Forks: []*lineage{}}
	}
	for _, sandbox := range sandboxes {
		if sandbox.ForkedFrom != nil && byID[*sandbox.ForkedFrom] != nil {
			source := byID[*sandbox.ForkedFrom]
			source.Forks = append(source.Forks, byID[sandbox.ID])
		} else {
			roots = append(roots, byID[sandbox.ID])
		}
	}
	if id != "" && byID[id] == nil {
		return nil, errdefs.NotFound.Errorf("sandbox %.80s not found", id)
	} else if id != "" {
		roots = []*lineage{byID[id]}
	}
	for queue := slices.Clone(roots); len(queue) > 0; queue = append(queue[1:], queue[0].Forks...) {
		if queue[0].History, err = daemon.History(ctx, queue[0].Sandbox.ID); err != nil && !errors.Is(err, errdefs.NotFound) {
			return nil, err
		}
	}
	return roots, nil
}

// draw puts the steps that the sandbox's present follows from in one column. What was undone, and its forks, lead off to the right.
func (l *lineage) draw(out *strings.Builder, first, indent string) {
	fmt.Fprintf(out, "%s%s  %s, from %s\n", first, l.Sandbox.ID, l.Sandbox.State, plainText(l.Sandbox.SnapshotTag, ""))
	d := drawing{out: out, next: map[int][]api.HistoryEntry{}, forks: map[int][]*lineage{}}
	known := map[int]bool{}
	place := func(after int) int {
		if !known[after] { // it has been forgotten
			return 0
		}
		return after
	}
	for _, entry := range l.History {
		known[entry.Index] = true
	}
	for _, entry := range l.History {
		d.next[place(entry.After)] = append(d.next[place(entry.After)], entry)
	}
	for _, fork := range l.Forks {
		d.forks[place(fork.Sandbox.ForkedAfter)] = append(d.forks[place(fork.Sandbox.ForkedAfter)], fork)
	}
	d.after(0, false, indent)
}

type drawing struct {
	out *strings.Builder
	// Both are by the index of the step that they follow.
	next  map[int][]api.HistoryEntry
	forks map[int][]*lineage
}

func (d drawing) after(index int, undone bool, indent string) {
	for {
		next := d.next[index]
		straight := slices.IndexFunc(next, func(entry api.HistoryEntry) bool { return !entry.Undone })
		if undone {
			straight = len(next) - 1
		}
		for _, fork := range d.forks[index] {
			fork.draw(d.out, indent+"├─ ", indent+"│  ")
		}
		for i, entry := range next {
			if i != straight {
				d.entry(indent+"├─ ", entry)
				d.after(entry.Index, true, indent+"│  ")
			}
		}
		if straight < 0 {
			return
		}
		d.entry(indent, next[straight])
		index = next[straight].Index
	}
}

func (d drawing) entry(indent string, entry api.HistoryEntry) {
	bullet, notes := "○", []string{strings.ReplaceAll(entry.Outcome, "_", " ")}
	if entry.Checkpoint != nil {
		bullet = "●"
	}
	if entry.Outcome == "failed" && entry.Error != nil {
		notes[0] = excerpt(*entry.Error)
	} else if entry.Outcome == "failed" && entry.ExitCode != nil {
		notes[0] = fmt.Sprint("exit ", *entry.ExitCode)
	}
	if entry.DurationMS != nil {
		notes = append(notes, elapsed(*entry.DurationMS).String())
	}
	if entry.Undone {
		notes = append(notes, "undone")
	}
	for _, tag := range entry.Branches {
		notes = append(notes, "then saved as "+tag)
	}
	fmt.Fprintf(d.out, "%s%s %d %s %s  (%s)\n", indent, bullet, entry.Index, entry.Kind, excerpt(entry.Text), strings.Join(notes, ", "))
}
