// Package history keeps what each sandbox was told to run.
//
// A log is a file of JSON lines that is only appended to, so it outlasts a
// killed daemon without any call waiting for the disk.
package history

import (
	"cmp"
	"regexp"
	"slices"
	"strings"
	"time"
)

// Kind is what an entry did to its guest.
type Kind string

// The kinds.
const (
	Exec  Kind = "exec"
	Eval  Kind = "eval"
	Adopt Kind = "adopt"
	Merge Kind = "merge"
)

// MaxText is how many bytes are kept of a command, a piece of code or an error.
const MaxText = 4 << 10

// Entry is one step. Undoing and going on makes the steps a tree.
type Entry struct {
	// Index counts from 1, and is never used again.
	Index int `json:"index"`
	// After is the step that the guest had last taken, or 0.
	After int       `json:"after,omitempty"`
	Kind  Kind      `json:"kind"`
	Text  string    `json:"text"`
	At    time.Time `json:"at"`
	// Job is the guest's name for it, if it has one that lasts.
	Job uint64 `json:"job,omitempty"`
	// Process means that it runs on without its caller.
	Process bool `json:"process,omitempty"`
	// Checkpoint is the tag of the snapshot from just before it, which may have been deleted since.
	Checkpoint string `json:"checkpoint,omitempty"`
	// Outcome is nil while it runs, or if its end was never seen.
	Outcome *Outcome `json:"outcome,omitempty"`

	// Branches are the tags under which the guest was saved after this step and before the next.
	Branches []string `json:"-"`
	// Undone means that the guest's present does not follow from it.
	Undone bool `json:"-"`
}

// Outcome is how a step ended.
type Outcome struct {
	// ExitCode is nil if the call failed before the guest had told of an end.
	ExitCode *int          `json:"exit_code,omitempty"`
	TimedOut bool          `json:"timed_out,omitempty"`
	Error    string        `json:"error,omitempty"`
	Duration time.Duration `json:"duration_ns"`
}

// Timeline is a whole log.
type Timeline struct {
	// Entries are the oldest first.
	Entries []Entry
	// Tip is the last step that the guest's present follows from, or 0.
	Tip int
	// marks has, for each tag, the tip at which it was saved.
	marks map[string]int
}

// Find returns nil for a step that never was, or has been forgotten.
func (t Timeline) Find(index int) *Entry {
	at, found := slices.BinarySearchFunc(t.Entries, index, func(e Entry, index int) int { return cmp.Compare(e.Index, index) })
	if !found {
		return nil
	}
	return &t.Entries[at]
}

// Line returns the steps that the guest's present follows from, the newest first.
func (t Timeline) Line() (line []*Entry) {
	for entry := t.Find(t.Tip); entry != nil && len(line) < len(t.Entries); entry = t.Find(entry.After) {
		line = append(line, entry)
	}
	return line
}

// TipAt returns the tip of the guest that a tag holds, or 0 if that is not of this sandbox.
func (t Timeline) TipAt(tag string) int {
	for _, entry := range t.Entries {
		if entry.Checkpoint == tag {
			return entry.After
		}
	}
	return t.marks[tag]
}

func shorten(text string) string {
	if len(text) > MaxText {
		return strings.ToValidUTF8(text[:MaxText], "") + "…"
	}
	return text
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// CommandText is a command as it would be typed.
func CommandText(args []string) string {
	// The clients give a script to a shell that looks for bash.
	if len(args) == 5 && args[1] == "-c" && strings.HasSuffix(args[2], `exec sh -c "$1"`) {
		return args[4]
	}
	var text strings.Builder
	for _, arg := range args {
		if arg = arg[:min(len(arg), MaxText+1)]; !plainWord.MatchString(arg) {
			arg = "'" + strings.ReplaceAll(arg, "'", `'\''`) + "'"
		}
		if text.WriteString(" " + arg); text.Len() > MaxText+1 {
			break
		}
	}
	return strings.TrimPrefix(text.String(), " ")
}
