package changes

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/changes/textdiff"
)

// Conflict is a name that the two sides have changed in ways that do not go together.
type Conflict struct{ Name, Reason string }

// Merge is the plan to make a comparison's changes in a third directory, the target. Making it changes nothing.
type Merge struct {
	Conflicts []Conflict
	// Changes are what Apply does to the target.
	Changes []Change

	source *Comparison
	target guest.Tree
	// present is what the target has, and wanted what is to differ from that, with nil for a removal.
	present, wanted entries
	// byLine are the texts that both have changed, with the result once there is one.
	byLine map[string]string
}

// Merge plans to bring the changes from Old to New into the target.
func (c *Comparison) Merge(ctx context.Context, target guest.Tree) (m *Merge, err error) {
	m = &Merge{source: c, target: target, wanted: entries{}, byLine: map[string]string{}}
	touched := map[string]bool{}
	for _, name := range c.names {
		for ; !touched[name]; name = parentOf(name) {
			touched[name] = true
		}
	}
	if m.present, err = inspect(ctx, target, slices.Sorted(maps.Keys(touched))); err != nil {
		return nil, err
	}
	for _, name := range c.names {
		if reason := m.decide(name, c.before[name], m.present[name], c.after[name]); reason != "" {
			m.refuse(name, reason)
		}
	}
	if err := m.mergeTexts(ctx); err != nil {
		return nil, err
	}
	m.settleDirs()
	slices.SortStableFunc(m.Conflicts, func(a, b Conflict) int { return cmp.Compare(a.Name, b.Name) })
	m.Conflicts = slices.CompactFunc(m.Conflicts, func(a, b Conflict) bool { return a.Name == b.Name })
	for _, name := range slices.Sorted(maps.Keys(m.wanted)) {
		if speaksForItself(m.present[name], m.wanted[name]) {
			m.Changes = append(m.Changes, changeOf(name, m.present[name], m.wanted[name]))
		}
	}
	return m, nil
}

func (m *Merge) refuse(name, reason string) {
	m.Conflicts = append(m.Conflicts, Conflict{name, reason})
	delete(m.wanted, name)
}

// decide returns the reason for a conflict, if there is one.
func (m *Merge) decide(name string, base, ours, theirs entry) (conflict string) {
	switch {
	case same(ours, theirs):
	case ours.GetPassed() == wire.Passed_PASSED_FOREIGN && name != "":
		return "it is a mount point or a special file here"
	case same(ours, base), isDir(base) && isDir(ours) && !isDir(theirs):
		m.wanted[name] = theirs
	case theirs == nil && isDir(base) != isDir(ours): // something new has taken its name
	case theirs == nil:
		return "it was changed here and deleted there"
	case ours == nil && isDir(base) != isDir(theirs):
		m.wanted[name] = theirs
	case ours == nil && isDir(theirs): // it comes back if something is put in it
	case ours == nil:
		return "it was deleted here and changed there"
	case kindOf(ours) != kindOf(theirs):
		return "it is not the same kind of file on both sides"
	default:
		return m.combine(name, base, ours, theirs)
	}
	return ""
}

// combine is decide for a name that is of one kind on both sides.
func (m *Merge) combine(name string, base, ours, theirs entry) (conflict string) {
	wanted := &wire.TreeEntry{Name: theirs.GetName(), Size: theirs.GetSize(), Digest: theirs.GetDigest(), Target: theirs.GetTarget()}
	isNew := kindOf(base) != kindOf(ours)
	pick := func(field func(entry) uint32) uint32 {
		if !isNew && field(base) == field(ours) {
			return field(theirs)
		} else if field(ours) != field(theirs) && (isNew || field(base) != field(theirs)) && !isDir(ours) {
			conflict = "the two sides gave it different modes or owners"
		}
		return field(ours)
	}
	wanted.Mode, wanted.Uid, wanted.Gid = pick(entry.GetMode), pick(entry.GetUid), pick(entry.GetGid)
	_, small := sizeOf(base, ours, theirs)
	switch {
	case sameContent(ours, theirs), sameContent(base, theirs):
		wanted.Digest, wanted.Target = ours.GetDigest(), ours.GetTarget()
	case sameContent(base, ours):
	case isNew:
		return "it was added on both sides, with different content"
	case kindOf(ours) == unix.S_IFLNK:
		return "the link was changed on both sides"
	case !small:
		return fmt.Sprintf("it was changed on both sides, and is over the %d MiB that are merged by line", maxFileBytes>>20)
	case conflict == "":
		m.byLine[name] = ""
	}
	if !same(wanted, ours) {
		m.wanted[name] = wanted
	}
	return conflict
}

func (m *Merge) mergeTexts(ctx context.Context) error {
	names, room := slices.Sorted(maps.Keys(m.byLine)), int64(maxReadBytes)
	for _, name := range names {
		size, _ := sizeOf(m.source.before[name], m.present[name], m.source.after[name])
		if room -= size; room < 0 {
			return errdefs.TooLarge.Errorf("the versions of the files that both sides have changed are over the limit of %d MiB: give a narrower path", maxReadBytes>>20)
		}
	}
	base, baseErr := load(ctx, m.source.Old, m.source.before, names)
	ours, oursErr := load(ctx, m.target, m.present, names)
	theirs, theirsErr := load(ctx, m.source.New, m.source.after, names)
	for _, name := range names {
		if err := cmp.Or(baseErr, oursErr, theirsErr, context.Cause(ctx)); err != nil {
			return err
		} else if isBinary(base[name]) || isBinary(ours[name]) || isBinary(theirs[name]) {
			m.refuse(name, "it is binary, and was changed on both sides")
			continue
		}
		merged, lines := textdiff.Merge(base[name], ours[name], theirs[name])
		if lines != nil {
			m.refuse(name, "both sides changed it at line "+strings.ReplaceAll(strings.Trim(fmt.Sprint(lines[:min(len(lines), 10)]), "[]"), " ", ", "))
			continue
		}
		wanted := m.wanted[name]
		if m.byLine[name], wanted.Size = merged, int64(len(merged)); merged == ours[name] {
			if wanted.Digest = m.present[name].GetDigest(); same(wanted, m.present[name]) {
				delete(m.wanted, name)
			}
		}
	}
	return nil
}

// settleDirs keeps those that still hold something, and brings back those that something is put in.
func (m *Merge) settleDirs() {
	removed := map[string]uint32{}
	for _, name := range slices.Backward(slices.Sorted(maps.Keys(m.wanted))) {
		switch wanted, present := m.wanted[name], m.present[name]; {
		case !isDir(present) || isDir(wanted) || present.GetChildren() == removed[name]:
			if wanted == nil {
				removed[parentOf(name)]++
			}
		case wanted == nil:
			delete(m.wanted, name)
		default:
			m.refuse(name, "it has become a file there, and the directory here has other contents")
		}
	}
	for _, name := range slices.Sorted(maps.Keys(m.wanted)) {
		for m.wanted[name] != nil && name != "" {
			if name = parentOf(name); isDir(m.wanted[name]) || isDir(m.present[name]) {
				break
			} else if m.present[name] != nil {
				m.refuse(name, "it is a directory there, with changes, and no directory here")
			} else {
				m.wanted[name] = &wire.TreeEntry{Mode: m.source.after[name].GetMode(), Uid: m.source.after[name].GetUid(), Gid: m.source.after[name].GetGid(), Children: 1}
			}
		}
	}
}

// Apply makes all the changes or none. The files that come whole are streamed from one guest to the other.
func (m *Merge) Apply(ctx context.Context) error {
	if len(m.Conflicts) > 0 {
		return errdefs.Conflict.Errorf("the merge has conflicts")
	}
	var removals, others, texts, copies []*wire.Edit
	var files []entry
	for _, name := range slices.Sorted(maps.Keys(m.wanted)) {
		edit := &wire.Edit{Name: []byte(name), Expected: m.present[name], Wanted: m.wanted[name]}
		if edit.Expected != nil && kindOf(edit.Expected) != kindOf(edit.Wanted) {
			removals, edit.Expected = append(removals, &wire.Edit{Name: edit.Name, Expected: edit.Expected}), nil
		}
		_, isMerged := m.byLine[name]
		switch edit.KeepContent = sameContent(edit.Expected, edit.Wanted); {
		case edit.Wanted == nil:
		case edit.KeepContent || !isFile(edit.Wanted):
			others = append(others, edit)
		case isMerged:
			texts = append(texts, edit)
		default:
			copies, files = append(copies, edit), append(files, edit.Wanted)
		}
	}
	input, stop := produce(ctx, func(ctx context.Context, output io.Writer) error {
		for _, edit := range texts {
			if _, err := io.WriteString(output, m.byLine[string(edit.GetName())]); err != nil {
				return err
			}
		}
		return fetch(ctx, m.source.New, files, func(entry) io.Writer { return output })
	})
	defer stop()
	slices.Reverse(removals)
	return m.target(ctx, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_APPLY, Edits: slices.Concat(removals, others, texts, copies)}, input, nil)
}
