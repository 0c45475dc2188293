package volume

import (
	"errors"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// sortedNames is how many names of one directory are held in memory. A larger one comes in sorted runs.
	sortedNames = 10_000
	// maxWalkedPath bounds a walk's depth. Renames can make paths that are longer than any call may name.
	maxWalkedPath = 4 * unix.PathMax
)

// entry is a file that a walk has come to.
type entry struct {
	place
	path string
	attr *wire.VolumeAttr
}

// eachChild leaves out what vanishes while it runs. Each path is prefix and a name.
func eachChild(found *os.File, prefix string, visit func(entry) error) error {
	dir, err := reopen(found, unix.S_IFDIR, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer dir.Close()
	for {
		names, err := dir.Readdirnames(sortedNames)
		if errors.Is(err, io.EOF) || errors.Is(err, unix.ENOENT) {
			return nil
		} else if err != nil {
			return err
		}
		slices.Sort(names)
		for _, name := range names {
			attr, err := statAt(dir, name)
			if err == nil {
				err = visit(entry{place{dir, name}, prefix + name, attr})
			}
			if err != nil && !errors.Is(err, unix.ENOENT) {
				return err
			}
		}
	}
}

// eachChild is the function of that name for a directory that a walk has come to.
func (e entry) eachChild(visit func(entry) error) error {
	if len(e.path) >= maxWalkedPath {
		return unix.ENAMETOOLONG
	}
	dir, err := e.open(unix.O_PATH)
	if err != nil {
		return err
	}
	defer dir.Close()
	return eachChild(dir, e.path+"/", visit)
}

// walk visits all that is under a directory, each directory before its contents, and follows no link.
func walk(found *os.File, visit func(entry) error) error {
	var descend func(entry) error
	descend = func(e entry) error {
		if err := visit(e); err != nil || !isKind(e.attr, unix.S_IFDIR) {
			return err
		}
		return e.eachChild(descend)
	}
	return eachChild(found, "", descend)
}
