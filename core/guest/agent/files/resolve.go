package files

import (
	"errors"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// errShielded means that a layer's entry lies where the running guest has its own files.
var errShielded = errors.New("the path belongs to the running guest")

var (
	guestDirs  = []string{"/proc", "/sys", "/dev", agentDir}
	guestLinks = []string{"/etc/hostname", "/etc/hosts", "/etc/resolv.conf", "/etc/machine-id"}
)

func shielded(name string) bool {
	return slices.Contains(guestLinks, name) || slices.ContainsFunc(guestDirs, func(dir string) bool { return within(name, dir) })
}

// resolver follows symbolic links itself, to know where a path leads before anything is written there.
type resolver struct {
	// root has no link in it. No result lies outside it.
	root string
	// create makes the directories that are missing.
	create bool
	// layer reads links as if root were "/", and keeps out of what is shielded.
	layer bool
}

// follow returns the path without links of the directory that name, taken from the root, leads to.
func (r resolver) follow(name string) (string, error) {
	top := "/"
	if r.layer {
		top = r.root
	}
	at, parts := r.root, strings.Split(name, "/")
	for links := 0; len(parts) > 0; {
		next := path.Join(at, parts[0])
		if parts = parts[1:]; next == at || !within(next, top) {
			continue
		}
		if r.layer && shielded(next) {
			return "", errShielded
		}
		target, err := os.Readlink(next)
		switch {
		case errors.Is(err, unix.EINVAL):
			at = next
		case errors.Is(err, unix.ENOENT) && !within(next, r.root):
			return "", r.outside()
		case errors.Is(err, unix.ENOENT) && r.create:
			if err := makeDir(next); err != nil {
				return "", err
			}
			at = next
		case err != nil:
			return "", err
		case links == maxLinks:
			return "", unix.ELOOP
		default:
			links++
			if parts = append(strings.Split(target, "/"), parts...); path.IsAbs(target) {
				at = top
			}
		}
	}
	if !within(at, r.root) {
		return "", r.outside()
	}
	return at, nil
}

func (r resolver) outside() error {
	return Refuse(unix.EINVAL, "a symbolic link leads out of %s", r.root)
}

// followFile is follow for a file, which need not exist. The root must be "/".
func (r resolver) followFile(name string) (string, error) {
	for range maxLinks {
		dir, base := path.Split(name)
		dir, err := r.follow(dir)
		if err != nil {
			return "", err
		}
		name = path.Join(dir, base)
		target, err := os.Readlink(name)
		if err != nil {
			return name, nil //nolint:nilerr // it is no link, and the caller will meet any other fault
		}
		if name = target; !path.IsAbs(target) {
			name = dir + "/" + target
		}
	}
	return "", unix.ELOOP
}

func makeDir(name string) error {
	parent, err := openDir(path.Dir(name))
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	if err := unix.Mkdirat(parent, path.Base(name), dirMode); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}
