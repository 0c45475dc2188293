// Package filetree is a read-only tree of files that a build copies from: a local directory, or a tar that is read in place.
// Nothing is unpacked, and no link leads out of a tree. Clients use it, so it runs on every system.
package filetree

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/moby/patternmatcher"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	maxFiles = 1_000_000
	// These two are Linux's limits.
	maxPath, maxLinks = 4095, 40
)

// Tree is a directory and all that is in it.
type Tree struct {
	root  *node
	count int
}

// node is a file. Hard links share one.
type node struct {
	// header has no name.
	header   tar.Header
	open     func() (io.ReadCloser, error)
	children map[string]*node
	sum      []byte
}

func newDir() *node {
	return &node{header: tar.Header{Typeflag: tar.TypeDir, Mode: 0o755, ModTime: time.Now()}, children: map[string]*node{}}
}

func (n *node) isDir() bool { return n.children != nil }

// New returns an empty tree.
func New() *Tree { return &Tree{root: newDir()} }

// Add adds a regular file, and its parents.
func (t *Tree) Add(name string, mode int64, content string) error {
	header := tar.Header{Typeflag: tar.TypeReg, Mode: mode, Size: int64(len(content)), ModTime: time.Now()}
	return t.put(name, &node{header: header, open: func() (io.ReadCloser, error) { return io.NopCloser(strings.NewReader(content)), nil }})
}

func split(name string) []string {
	return strings.FieldsFunc(path.Clean("/"+name), func(r rune) bool { return r == '/' })
}

// put replaces what has the name, but a directory keeps its contents.
func (t *Tree) put(name string, added *node) error {
	parts, dir := split(name), t.root
	if len(name) > maxPath {
		return errdefs.Invalid.Errorf("the path %.60q… is over Linux's limit of %d bytes", name, maxPath)
	} else if len(parts) == 0 {
		return nil
	}
	for i, part := range parts {
		if t.count >= maxFiles {
			return errdefs.TooLarge.Errorf("there are over %d files to copy from, which is the limit: leave some out in .dockerignore", maxFiles)
		}
		switch old, isLast := dir.children[part], i == len(parts)-1; {
		case old != nil && old.isDir() && isLast && added.isDir():
			old.header = added.header
		case isLast:
			dir.children[part], t.count = added, t.count+1
		case old == nil || !old.isDir():
			dir.children[part], t.count = newDir(), t.count+1
		}
		dir = dir.children[part]
	}
	return nil
}

// resolve follows links as if the tree were a root. It returns nil for what is not there.
func (t *Tree) resolve(name string) *node {
	trail := []*node{t.root}
	for parts, links := strings.Split(name, "/"), 0; len(parts) > 0; {
		part := parts[0]
		switch parts = parts[1:]; part {
		case "", ".":
			continue
		case "..":
			trail = trail[:max(1, len(trail)-1)]
			continue
		}
		next := trail[len(trail)-1].children[part]
		if next == nil || links > maxLinks {
			return nil
		} else if next.header.Typeflag != tar.TypeSymlink {
			trail = append(trail, next)
			continue
		}
		if links, parts = links+1, append(strings.Split(next.header.Linkname, "/"), parts...); path.IsAbs(next.header.Linkname) {
			trail = trail[:1]
		}
	}
	return trail[len(trail)-1]
}

// File is a file or a directory of a tree.
type File struct {
	// Path is the one that it was found under, from the tree's root.
	Path string
	node *node
}

// IsDir reports whether it is a directory.
func (f File) IsDir() bool { return f.node.isDir() }

// Find returns a file, or what its link leads to.
func (t *Tree) Find(name string) (File, bool) {
	name = path.Clean("/" + name)
	found := t.resolve(name)
	return File{name, found}, found != nil
}

// FindLink is Find for a name that may itself be a link.
func (t *Tree) FindLink(name string) (File, bool) {
	name = path.Clean("/" + name)
	if dir := t.resolve(path.Dir(name)); dir != nil && dir.children[path.Base(name)] != nil {
		return File{name, dir.children[path.Base(name)]}, true
	}
	return t.Find(name)
}

// IsGlob reports whether a pattern has a wildcard.
func IsGlob(pattern string) bool { return strings.ContainsAny(pattern, "*?[") }

// Glob returns what a pattern matches, in order. As in Docker, only a pattern with a wildcard may match nothing.
func (t *Tree) Glob(pattern string) (files []File, err error) {
	if found, ok := t.Find(pattern); ok && !IsGlob(pattern) {
		return []File{found}, nil
	} else if !IsGlob(pattern) {
		return nil, errdefs.Invalid.Errorf("%.200q is not found, or is among the files to ignore", pattern)
	}
	names := []string{"/"}
	for _, part := range split(pattern) {
		if _, err := path.Match(part, ""); err != nil {
			return nil, errdefs.Invalid.Errorf("%.200q: %w", pattern, err)
		}
		var next []string
		for _, name := range names {
			dir := t.resolve(name)
			if dir == nil {
				continue
			}
			for _, child := range slices.Sorted(maps.Keys(dir.children)) {
				if matches, _ := path.Match(part, child); matches {
					next = append(next, path.Join(name, child))
				}
			}
		}
		if names = next; len(names) > maxFiles { // links can make a tree endless
			return nil, errdefs.TooLarge.Errorf("%.200q matches over %d files", pattern, maxFiles)
		}
	}
	for _, name := range names {
		if found, ok := t.Find(name); ok {
			files = append(files, found)
		}
	}
	return files, nil
}

// ReadText returns a text file as document.Text does. Its error may be fs.ErrNotExist.
func (t *Tree) ReadText(name string) ([]byte, error) {
	found, ok := t.Find(name)
	if !ok {
		return nil, fs.ErrNotExist
	}
	content, err := found.Open()
	if err != nil {
		return nil, err
	}
	defer content.Close()
	data, err := io.ReadAll(io.LimitReader(content, document.MaxBytes+1))
	if err != nil {
		return nil, err
	}
	return document.Text(data)
}

// Open reads a regular file.
func (f File) Open() (io.ReadCloser, error) {
	if f.node.open == nil {
		return nil, errdefs.Invalid.Errorf("it is not a regular file")
	}
	return f.node.open()
}

// Tree returns a directory as a tree of its own, without what ignore matches.
func (f File) Tree(ignore *patternmatcher.PatternMatcher) (*Tree, error) {
	t := New()
	return t, f.node.walk("", func(name string, n *node) error {
		if ignored, err := ignore.MatchesOrParentMatches(name); ignored || err != nil {
			return err
		}
		if n.isDir() {
			n = &node{header: n.header, children: map[string]*node{}}
		}
		return t.put(name, n)
	})
}

// walk visits what is in a directory, each directory before its contents.
func (n *node) walk(prefix string, visit func(name string, n *node) error) error {
	for _, name := range slices.Sorted(maps.Keys(n.children)) {
		if err := visit(prefix+name, n.children[name]); err != nil {
			return err
		} else if err := n.children[name].walk(prefix+name+"/", visit); err != nil {
			return err
		}
	}
	return nil
}

// Digest covers names, modes and content, and neither owners nor times.
func (f File) Digest() (string, error) {
	hash := sha256.New()
	add := func(name string, n *node) error {
		err := n.hash()
		fmt.Fprintf(hash, "%q %c %o %q %x\n", name, n.header.Typeflag, n.header.Mode, n.header.Linkname, n.sum)
		return err
	}
	err := add(path.Base(f.Path), f.node)
	if err == nil {
		err = f.node.walk("", add)
	}
	return fmt.Sprintf("%x", hash.Sum(nil)), err
}

func (n *node) hash() error {
	if n.open == nil || n.sum != nil {
		return nil
	}
	content, err := n.open()
	if err != nil {
		return err
	}
	defer content.Close()
	hash := sha256.New()
	if _, err = io.Copy(hash, content); err == nil {
		n.sum = hash.Sum(nil)
	}
	return err
}
