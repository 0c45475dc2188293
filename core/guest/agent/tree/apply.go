package tree

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/wire"
)

// apply touches the directory only once all the input has come, and takes back its steps if one fails.
func (d Disk) apply(root string, edits []*wire.Edit, input io.Reader) error {
	staging, err := os.MkdirTemp(cmp.Or(d.Staging, topOf(root)), ".forkd-draft-")
	if err != nil {
		return err
	}
	staged := func(i int) string { return path.Join(staging, strconv.Itoa(i)) }
	for i := 0; i < len(edits) && err == nil; i++ {
		err = at(path.Join(root, string(edits[i].GetName())), stage(staged(i), edits[i], input))
	}
	if err == nil { // the host ends the input only if it was sound
		_, err = io.Copy(io.Discard, input)
	}
	var steps journal
	if err == nil {
		err = steps.makeParents(root)
	}
	for i := 0; i < len(edits) && err == nil; i++ {
		name := path.Join(root, string(edits[i].GetName()))
		err = at(name, steps.edit(name, staged(i), edits[i], d.hasWriter))
	}
	if err != nil {
		if failure := steps.takeBack(); failure != nil {
			return fmt.Errorf("the merge is half done, and the files that it replaced are in %s: %s; %s", staging, err.Error(), failure.Error())
		}
	}
	_ = os.RemoveAll(staging)
	return err
}

// at names the user's file in place of a staged one.
func at(name string, err error) error {
	if errno, ok := errors.AsType[unix.Errno](err); ok && !errors.As(err, new(files.Refusal)) {
		return &fs.PathError{Op: "merge", Path: name, Err: errno}
	}
	return err
}

func stage(name string, edit *wire.Edit, input io.Reader) (err error) {
	wanted := edit.GetWanted()
	switch {
	case wanted == nil || edit.GetKeepContent():
		return nil
	case kindOf(wanted) == unix.S_IFDIR:
		err = os.Mkdir(name, 0o700)
	case kindOf(wanted) == unix.S_IFLNK:
		err = os.Symlink(string(wanted.GetTarget()), name)
	default:
		var file *os.File
		if file, err = os.OpenFile(name, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600); err == nil {
			_, err = io.CopyN(file, input, wanted.GetSize())
			err = errors.Join(err, file.Close())
		}
	}
	if err != nil {
		return err
	}
	return setAttributes(name, wanted)
}

// setAttributes sets the mode last, since a change of owner clears the setuid bit.
func setAttributes(name string, like *wire.TreeEntry) error {
	if err := unix.Lchown(name, int(like.GetUid()), int(like.GetGid())); err != nil || kindOf(like) == unix.S_IFLNK {
		return err
	}
	return unix.Chmod(name, like.GetMode()&^unix.S_IFMT)
}

// journal has the reverse of each step that was taken.
type journal []func() error

func (j *journal) note(err error, reverse func() error) error {
	if err == nil {
		*j = append(*j, reverse)
	}
	return err
}

func (j journal) takeBack() (err error) {
	for _, reverse := range slices.Backward(j) {
		err = errors.Join(err, reverse())
	}
	return err
}

func (j *journal) makeParents(name string) error {
	parent := path.Dir(name)
	if unix.Access(parent, unix.F_OK) == nil {
		return nil
	} else if err := j.makeParents(parent); err != nil {
		return err
	}
	return j.note(os.Mkdir(parent, 0o755), func() error { return unix.Rmdir(parent) })
}

func (j *journal) edit(name, staged string, edit *wire.Edit, hasWriter func(name string) bool) error {
	found, err := examine(name)
	if err != nil {
		return err
	} else if !isAsExpected(found, edit.GetExpected()) {
		return errChanged(name)
	}
	// No link may have taken the place of one of its directories.
	parent, err := open(path.Dir(name), unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return errChanged(path.Dir(name))
	}
	parent.Close()
	move := func(from, to string, flags uint) error {
		rename := func(from, to string) error { return unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, flags) }
		return j.note(rename(from, to), func() error { return rename(to, from) })
	}
	switch {
	case edit.GetKeepContent():
		*j = append(*j, func() error { return setAttributes(name, found) })
		return setAttributes(name, edit.GetWanted())
	case found == nil:
		return move(staged, name, unix.RENAME_NOREPLACE)
	case kindOf(found) == unix.S_IFREG && kindOf(edit.GetWanted()) == unix.S_IFREG && hasWriter(name):
		return j.overwrite(name, staged, found, edit.GetWanted())
	case edit.GetWanted() != nil:
		return move(staged, name, unix.RENAME_EXCHANGE)
	case kindOf(found) == unix.S_IFDIR:
		return j.note(unix.Rmdir(name), func() error { return errors.Join(unix.Mkdir(name, 0o700), setAttributes(name, found)) })
	}
	return move(name, staged, unix.RENAME_NOREPLACE)
}

// overwrite keeps the inode. With a new one, all that the file's writer wrote from then on would be lost.
func (j *journal) overwrite(name, staged string, found, wanted *wire.TreeEntry) error {
	backup := staged + ".old"
	if err := errors.Join(os.WriteFile(backup, nil, 0o600), copyOver(backup, name)); err != nil {
		return err
	}
	*j = append(*j, func() error { return errors.Join(copyOver(name, backup), setAttributes(name, found)) })
	if err := copyOver(name, staged); err != nil {
		return err
	}
	return setAttributes(name, wanted)
}

// copyOver truncates last, so that a mapping never lies past the end of the file for a moment.
func copyOver(to, from string) error {
	file, err := open(to, unix.O_WRONLY|unix.O_NONBLOCK)
	if err != nil {
		return err
	}
	size, err := copyFile(file, from)
	if err == nil {
		err = file.Truncate(size)
	}
	return errors.Join(err, file.Close())
}

// hasWriter reports whether a file is open or mapped for writing, which is when the kernel refuses a read lease.
func (d Disk) hasWriter(name string) bool {
	if topOf(path.Dir(name)) == "/" { // a mapping holds only the file in the overlay's upper half
		name = d.Written + name
	}
	fd, err := unix.Open(name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	return errors.Is(err, unix.EAGAIN)
}

// isAsExpected goes by content, since a write through a mapping need not move any of a file's times.
func isAsExpected(found, expected *wire.TreeEntry) bool {
	return kindOf(found) == kindOf(expected) && bytes.Equal(found.GetTarget(), expected.GetTarget()) && bytes.Equal(found.GetDigest(), expected.GetDigest())
}
