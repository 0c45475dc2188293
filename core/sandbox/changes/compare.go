// Package changes finds what differs between two guests' copies of a directory, and merges that into a third.
//
// The guests describe their own files, so the host mounts no disk, and believes nothing that leads out of the directory.
package changes

import (
	"bytes"
	"context"
	"maps"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/ignore"
	"github.com/forkd/forkd/core/guest/wire"
)

const maxPatterns, maxPatternBytes = 256, 256

type (
	entry   = *wire.TreeEntry
	entries = map[string]entry
)

// Sides are one directory in two guests.
type Sides struct {
	Old, New guest.Tree
	// Exclude has patterns as in .gitignore.
	Exclude []string
	// SameImage lets the directories that neither has written in, and the files that have the same inode and times, go unread.
	SameImage bool
}

// Comparison is what differs between two sides.
type Comparison struct {
	Sides
	// names are those that differ, each directory before its contents.
	names []string
	// before and after have them, with digests, and all their directories.
	before, after entries
}

// CheckPatterns refuses a list that would take long to match.
func CheckPatterns(exclude []string) error {
	tooLong := func(pattern string) bool { return len(pattern) > maxPatternBytes || strings.Count(pattern, "**") > 4 }
	if len(exclude) > maxPatterns || slices.ContainsFunc(exclude, tooLong) {
		return errdefs.Invalid.Errorf("exclude may have %d patterns, each of %d bytes and with ** up to 4 times", maxPatterns, maxPatternBytes)
	}
	for _, pattern := range exclude {
		if len(ignore.Rules{}.With("", []string{pattern})) == 0 || strings.ToValidUTF8(pattern, "") != pattern {
			return errdefs.Invalid.Errorf("exclude: %q is not a pattern as in .gitignore", pattern)
		}
	}
	return nil
}

func kindOf(e entry) uint32 { return e.GetMode() & unix.S_IFMT }
func isDir(e entry) bool    { return kindOf(e) == unix.S_IFDIR }
func isFile(e entry) bool   { return kindOf(e) == unix.S_IFREG }

func sameContent(a, b entry) bool {
	return kindOf(a) == kindOf(b) && bytes.Equal(a.GetDigest(), b.GetDigest()) && bytes.Equal(a.GetTarget(), b.GetTarget())
}

func same(a, b entry) bool {
	return sameContent(a, b) && a.GetMode() == b.GetMode() && a.GetUid() == b.GetUid() && a.GetGid() == b.GetGid()
}

func parentOf(name string) string { return name[:max(0, strings.LastIndexByte(name, '/'))] }

// Compare reads only the files that may have changed.
func Compare(ctx context.Context, sides Sides) (*Comparison, error) {
	c := &Comparison{Sides: sides}
	if err := c.survey(ctx); err != nil {
		return nil, err
	} else if len(c.before)+len(c.after) == 0 {
		return nil, errdefs.NotFound.Errorf("the directory is on neither side: no such file or directory")
	}
	var suspects []string
	for _, name := range c.judged() {
		if a, b := c.before[name], c.after[name]; !same(a, b) || (isFile(a) && !c.isUntouched(a, b)) {
			suspects = append(suspects, name)
		}
	}
	var inspections errgroup.Group
	inspections.Go(func() error { return refresh(ctx, c.Old, c.before, suspects) })
	inspections.Go(func() error { return refresh(ctx, c.New, c.after, suspects) })
	err := inspections.Wait()
	c.names = slices.DeleteFunc(suspects, func(name string) bool { return same(c.before[name], c.after[name]) })
	return c, err
}

func (c *Comparison) isUntouched(a, b entry) bool {
	return c.SameImage && a.GetInode() == b.GetInode() && a.GetSize() == b.GetSize() &&
		a.GetChangedUnixNanos() == b.GetChangedUnixNanos() && a.GetModifiedUnixNanos() == b.GetModifiedUnixNanos()
}

// survey has each side open the directories that the other has written in, and those that the other lacks.
func (c *Comparison) survey(ctx context.Context) (err error) {
	var deep [][]byte
	if !c.SameImage {
		deep = [][]byte{{}}
	}
	list := func(side guest.Tree, opposite entries, deep [][]byte, isOld bool) (entries, error) {
		op := &wire.FileOp{Action: wire.FileAction_FILE_ACTION_SURVEY, Exclude: c.Exclude, Deep: deep, OpenIgnored: isOld}
		for name, e := range opposite {
			if isOpen(e) {
				op.Names = append(op.Names, []byte(name))
			}
		}
		return side.Describe(ctx, op)
	}
	if c.after, err = list(c.New, nil, deep, false); err == nil {
		c.before, err = list(c.Old, c.after, deep, true)
	}
	if err == nil && len(unopened(c.after, c.before, isOpen)) > 0 {
		c.after, err = list(c.New, c.before, deep, false)
	}
	isNoDir := func(e entry) bool { return !isDir(e) }
	goneOld, goneNew := unopened(c.before, c.after, isNoDir), unopened(c.after, c.before, isNoDir)
	if err == nil && len(goneOld) > 0 {
		c.before, err = list(c.Old, c.after, goneOld, true)
	}
	if err == nil && len(goneNew) > 0 {
		c.after, err = list(c.New, c.before, goneNew, false)
	}
	return err
}

func isOpen(e entry) bool { return isDir(e) && e.GetPassed() == wire.Passed_PASSED_NOT }

// unopened returns the image's directories on one side whose counterpart is of some sort.
func unopened(own, opposite entries, sort func(entry) bool) (names [][]byte) {
	for name, e := range own {
		if e.GetPassed() == wire.Passed_PASSED_IMAGE && sort(opposite[name]) {
			names = append(names, []byte(name))
		}
	}
	return names
}

// judged returns the names that count, in order. The newer side says what git ignores, unless it lacks the name.
func (c *Comparison) judged() (names []string) {
	all, excluded := maps.Clone(c.before), ignore.Excluding(c.Exclude)
	maps.Copy(all, c.after)
	counts := map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(all)) {
		before, after, parent := c.before[name], c.after[name], parentOf(name)
		switch {
		case all[name].GetPassed() == wire.Passed_PASSED_IGNORED:
		case before.GetPassed() == wire.Passed_PASSED_FOREIGN || after.GetPassed() == wire.Passed_PASSED_FOREIGN:
		case name != "" && (!counts[parent] || excluded.Match(name, isDir(all[name]))):
		case name != "" && ((before != nil && !isDir(c.before[parent])) || (after != nil && !isDir(c.after[parent]))):
		case name == "" && !isDir(all[name]):
		default:
			counts[name], names = true, append(names, name)
		}
	}
	return names
}

func inspect(ctx context.Context, side guest.Tree, names []string) (entries, error) {
	if len(names) == 0 {
		return entries{}, nil
	}
	return side.Describe(ctx, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_INSPECT, Names: asBytes(names)})
}

func asBytes(names []string) (converted [][]byte) {
	for _, name := range names {
		converted = append(converted, []byte(name))
	}
	return converted
}

// refresh gives digests to the named entries that a side has.
func refresh(ctx context.Context, side guest.Tree, known entries, names []string) error {
	names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return known[name] == nil })
	found, err := inspect(ctx, side, names)
	for _, name := range names {
		if known[name] = found[name]; !isFile(found[name]) && !isDir(found[name]) && kindOf(found[name]) != unix.S_IFLNK {
			delete(known, name)
		}
	}
	return err
}
