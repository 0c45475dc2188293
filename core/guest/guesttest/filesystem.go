package guesttest

import (
	"cmp"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/guest/wire"
)

// fileSystem has every file and directory under its clean, absolute name.
type fileSystem map[string]*file

type file struct {
	// Mode has the type's bits.
	Mode uint32
	// Data is a link's target.
	Data       []byte `json:",omitempty"`
	UID        uint32 `json:",omitempty"`
	Changed    int64
	Attributes map[string]string `json:",omitempty"`
}

func (f *file) isDir() bool  { return f != nil && f.Mode&syscall.S_IFMT == syscall.S_IFDIR }
func (f *file) isLink() bool { return f != nil && f.Mode&syscall.S_IFMT == syscall.S_IFLNK }

func imageFiles() fileSystem {
	files := fileSystem{
		"/etc/passwd": {Mode: syscall.S_IFREG | 0o644, Data: []byte("root:x:0:0::/root:/bin/bash\nuser:x:1000:1000::/home/user:/bin/bash\n")},
		"/etc/group":  {Mode: syscall.S_IFREG | 0o644, Data: []byte("root:x:0:\nuser:x:1000:\n")},
		"/home/user":  {Mode: syscall.S_IFDIR | 0o755, UID: 1000},
	}
	for _, name := range []string{"/", "/etc", "/home", "/root", "/run", "/tmp"} {
		files[name] = &file{Mode: syscall.S_IFDIR | 0o755}
	}
	return files
}

type account struct {
	name, home string
	uid        uint32
}

func (files fileSystem) account(user string) (account, bool) {
	user, _, _ = strings.Cut(cmp.Or(user, "root"), ":")
	passwd, _ := files.read("/etc/passwd")
	for line := range strings.Lines(string(passwd)) {
		if fields := strings.Split(line, ":"); len(fields) == 7 && (fields[0] == user || fields[2] == user) {
			uid, _ := strconv.ParseUint(fields[2], 10, 32)
			return account{fields[0], fields[5], uint32(uid)}, true
		}
	}
	return account{}, false
}

func (a account) resolve(dir, name string) string {
	switch {
	case path.IsAbs(name):
		return path.Clean(name)
	case name == "~" || strings.HasPrefix(name, "~/"):
		return path.Join(a.home, name[1:])
	case path.IsAbs(dir):
		return path.Join(dir, name)
	}
	return path.Join(a.home, dir, name)
}

func refuse(name string, errno syscall.Errno) error {
	return &fs.PathError{Op: "open", Path: name, Err: errno}
}

func (files fileSystem) find(name string) (*file, error) {
	if found := files[name]; found != nil {
		return found, nil
	} else if parent := files[path.Dir(name)]; parent != nil && !parent.isDir() {
		return nil, refuse(name, syscall.ENOTDIR)
	}
	return nil, refuse(name, syscall.ENOENT)
}

func (files fileSystem) read(name string) ([]byte, error) {
	found, err := files.find(name)
	if err != nil {
		return nil, err
	} else if found.isDir() {
		return nil, refuse(name, syscall.EISDIR)
	}
	return found.Data, nil
}

// list returns the whole names of what is in a directory.
func (files fileSystem) list(dir string) ([]string, error) {
	if found, err := files.find(dir); err != nil {
		return nil, err
	} else if !found.isDir() {
		return nil, refuse(dir, syscall.ENOTDIR)
	}
	return slices.DeleteFunc(files.below(dir), func(name string) bool { return path.Dir(name) != dir }), nil
}

// below returns all names under a directory, each directory before its contents.
func (files fileSystem) below(dir string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(files)), func(name string) bool { return !isBelow(dir, name) })
}

func isBelow(dir, name string) bool {
	return name != dir && strings.HasPrefix(name, strings.TrimSuffix(dir, "/")+"/")
}

// editor changes files for one user, and tells the watches.
type editor struct {
	*Guest
	account
}

func (e editor) put(name string, f *file) {
	change := wire.FileChange_FILE_CHANGE_MODIFIED
	if e.files[name] == nil {
		change = wire.FileChange_FILE_CHANGE_CREATED
	}
	e.files[name], f.Changed = f, e.world.stamp()
	e.notify(change, name)
}

func (e editor) write(name string, data []byte) error {
	written := file{Mode: syscall.S_IFREG | 0o644, UID: e.uid}
	if old, err := e.files.find(name); old.isDir() {
		return refuse(name, syscall.EISDIR)
	} else if old != nil {
		written = *old
	} else if !e.files[path.Dir(name)].isDir() {
		return err
	}
	written.Data = data
	e.put(name, &written)
	return nil
}

func (e editor) mkdirAll(name string) error {
	if old := e.files[name]; old.isDir() {
		return nil
	} else if old != nil {
		return refuse(name, syscall.ENOTDIR)
	}
	err := e.mkdirAll(path.Dir(name))
	if err == nil {
		e.put(name, &file{Mode: syscall.S_IFDIR | 0o755, UID: e.uid})
	}
	return err
}

func (e editor) remove(name string) error {
	if _, err := e.files.find(name); err != nil {
		return err
	}
	for _, each := range append(e.files.below(name), name) {
		delete(e.files, each)
		e.notify(wire.FileChange_FILE_CHANGE_REMOVED, each)
	}
	return nil
}

func (e editor) move(from, to string) error {
	if _, err := e.files.find(from); err != nil || from == to {
		return err
	} else if err := e.mkdirAll(path.Dir(to)); err != nil {
		return err
	}
	for _, each := range append([]string{from}, e.files.below(from)...) {
		e.put(to+strings.TrimPrefix(each, from), e.files[each])
	}
	return e.remove(from)
}
