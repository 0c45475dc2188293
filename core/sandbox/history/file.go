package history

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"os"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
)

// Format is the newest version of the file.
const Format = 1

// line is one change. A line break comes before each, which sets it apart from one that a crash has cut short.
type line struct {
	Format int    `json:"format,omitempty"`
	Began  *Entry `json:"began,omitempty"`
	// Ended is the index that Outcome belongs to.
	Ended   int      `json:"ended,omitempty"`
	Outcome *Outcome `json:"outcome,omitempty"`
	Tip     *int     `json:"tip,omitempty"`
	// Mark is a tag that was saved at the tip MarkedAt.
	Mark     string `json:"mark,omitempty"`
	MarkedAt int    `json:"marked_at,omitempty"`
}

func (l line) appendTo(text []byte) []byte {
	encoded, _ := json.Marshal(l) // it holds nothing that can fail
	return append(append(text, '\n'), encoded...)
}

func read(path string) (t Timeline, size int, err error) {
	text, err := os.ReadFile(path)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return t, 0, err
	}
	t.marks = map[string]int{}
	outcomes := map[int]*Outcome{}
	for encoded := range bytes.Lines(text) {
		var l line
		switch err := json.Unmarshal(encoded, &l); {
		case l.Format > Format:
			return t, 0, errdefs.Unsupported.Errorf("the history has format %d and this forkd reads %d: upgrade forkd", l.Format, Format)
		case err != nil:
		case l.Began != nil:
			t.Entries, t.Tip = append(t.Entries, *l.Began), l.Began.Index
		case l.Outcome != nil:
			outcomes[l.Ended] = l.Outcome
		case l.Tip != nil:
			t.Tip = *l.Tip
		case l.Mark != "":
			t.marks[l.Mark] = l.MarkedAt
		}
	}
	slices.SortStableFunc(t.Entries, func(a, b Entry) int { return cmp.Compare(a.Index, b.Index) })
	for i := range t.Entries {
		entry := &t.Entries[i]
		entry.Outcome, entry.Undone = cmp.Or(outcomes[entry.Index], entry.Outcome), true
	}
	for _, entry := range t.Line() {
		entry.Undone = false
	}
	for _, tag := range slices.Sorted(maps.Keys(t.marks)) {
		if entry := t.Find(t.marks[tag]); entry != nil {
			entry.Branches = append(entry.Branches, tag)
		}
	}
	return t, len(text), nil
}

// halved encodes the newer half of the steps, and those of the rest that must be kept.
func (t Timeline) halved(keep func(Entry) bool) []byte {
	// A step that followed a forgotten one now follows that one's nearest ancestor that stays.
	standIn := map[int]int{}
	resolve := func(index int) int {
		if ancestor, forgotten := standIn[index]; forgotten {
			return ancestor
		}
		return index
	}
	text := line{Format: Format}.appendTo(nil)
	for i, entry := range t.Entries {
		if entry.After = resolve(entry.After); i < len(t.Entries)/2 && !keep(entry) {
			standIn[entry.Index] = entry.After
			continue
		}
		text = line{Began: &entry}.appendTo(text)
		for _, tag := range entry.Branches[max(0, len(entry.Branches)-maxMarks):] {
			text = line{Mark: tag, MarkedAt: entry.Index}.appendTo(text)
		}
	}
	return line{Tip: new(resolve(t.Tip))}.appendTo(text)
}
