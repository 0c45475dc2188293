package files

import (
	"errors"
	"hash/maphash"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// A layer removes the file NAME by having .wh.NAME, and all in a directory by having the opaque marker there.
const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// pathSet holds paths with their parents, as hashes: a layer may have a million.
type pathSet map[uint64]struct{}

var pathSeed = maphash.MakeSeed()

func (s pathSet) add(name string) {
	for ; !s.has(name); name = path.Dir(name) {
		s[maphash.String(pathSeed, name)] = struct{}{}
	}
}

func (s pathSet) has(name string) bool {
	_, found := s[maphash.String(pathSeed, name)]
	return found
}

func (x *extractor) whiteout(name string) error {
	parent, marker := path.Split(name)
	hidden := strings.TrimPrefix(marker, whiteoutPrefix)
	switch {
	case strings.Contains("/"+parent, "/"+whiteoutPrefix):
		return nil // the notes of aufs
	case hidden == "" || hidden == "." || hidden == "..":
		return Refuse(unix.EINVAL, "it is a whiteout of no name")
	}
	dir, err := x.resolver.follow(parent)
	if err == nil {
		x.parent.given = ""
		if marker != opaqueMarker {
			err = x.hide(path.Join(dir, hidden))
		} else {
			err = x.hideChildren(dir)
		}
	}
	if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
		return nil
	}
	return err
}

// hide removes what earlier layers put at name. This layer's own entries stay, wherever the whiteout comes among them.
func (x *extractor) hide(name string) error {
	switch {
	case shielded(name):
		return nil
	case !x.written.has(name) && name != "/etc" && name != "/run": // they have the agent's links and directory
		return os.RemoveAll(name)
	case isDir(name):
		return x.hideChildren(name)
	}
	return nil
}

func (x *extractor) hideChildren(dir string) error {
	return eachChild(dir, walkedNames, func(name string, _ fs.FileInfo) error { return x.hide(name) })
}
