// Package files holds the agent's file operations. Each takes absolute, clean
// paths, and works on the calling goroutine alone, whose thread may have a user's rights.
// An error wraps the syscall.Errno that says what kind it is.
package files

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// maxLinks is Linux's limit on the symbolic links in one path.
	maxLinks = 40
	dirMode  = 0o755
)

// Refusal has the kind of an errno, in better words than the errno's.
type Refusal struct {
	text  string
	errno unix.Errno
}

func (r Refusal) Error() string { return r.text }
func (r Refusal) Unwrap() error { return r.errno }

// Refuse makes a Refusal.
func Refuse(errno unix.Errno, format string, args ...any) error {
	return Refusal{fmt.Sprintf(format, args...), errno}
}

// failed names the user's path in place of whatever the system call was given.
func failed(name string, err error) error {
	if failure, ok := err.(*fs.PathError); ok { //nolint:errorlint // one that is wrapped has been explained
		err = failure.Err
	}
	if errno, ok := err.(unix.Errno); ok { //nolint:errorlint // likewise
		return &fs.PathError{Path: name, Err: errno}
	}
	return err
}

// Explain words an operation's error for the user, who has no use for the name of a system call.
func Explain(err error) string {
	failure, ok := errors.AsType[*fs.PathError](err)
	switch {
	case !ok:
		return err.Error()
	case errors.Is(err, unix.ENOSPC):
		return failure.Path + ": no space left in the guest"
	}
	return failure.Path + ": " + failure.Err.Error()
}

var buffers = sync.Pool{New: func() any { return new([wire.MaxData]byte) }}

// pour is io.Copy without a new buffer for each file.
func pour(to io.Writer, from io.Reader) (int64, error) {
	// A file's own WriteTo would make one.
	if _, isFile := from.(*os.File); !isFile {
		if direct, can := from.(io.WriterTo); can {
			return direct.WriteTo(to)
		}
	}
	buffer := buffers.Get().(*[wire.MaxData]byte)
	defer buffers.Put(buffer)
	return io.CopyBuffer(struct{ io.Writer }{to}, struct{ io.Reader }{from}, buffer[:])
}

// requireRegular refuses what could block for ever, or never end.
func requireRegular(name string, info fs.FileInfo) error {
	kind := "a device"
	switch info.Mode().Type() {
	case 0:
		return nil
	case fs.ModeDir:
		return Refuse(unix.EISDIR, "%s is a directory, not a file", name)
	case fs.ModeNamedPipe:
		kind = "a FIFO"
	case fs.ModeSocket:
		kind = "a socket"
	}
	return Refuse(unix.EINVAL, "%s is %s, not a regular file", name, kind)
}

// Read copies a regular file to its end, whatever size it claims.
func Read(ctx context.Context, name string, output io.Writer) error {
	// Merely opening a FIFO or a device has effects.
	info, err := os.Stat(name)
	if err == nil {
		err = requireRegular(name, info)
	}
	if err != nil {
		return err
	}
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	defer context.AfterFunc(ctx, func() { file.Close() })() // some files of /proc wait for more
	// That spares a large file a copy. Some small ones, as in /proc, must be read in one piece.
	if direct, can := output.(io.ReaderFrom); can && info.Size() > wire.MaxData {
		_, err = direct.ReadFrom(file)
	} else {
		_, err = pour(output, file)
	}
	return err
}

// Remove deletes a file, a link, or a directory with all in it.
func Remove(name string) error {
	if name == "/" {
		return Refuse(unix.EINVAL, "the root directory cannot be removed")
	}
	if _, err := os.Lstat(name); err != nil {
		return err
	}
	return os.RemoveAll(name)
}

// Mkdir makes a directory and its parents. It may exist already.
func Mkdir(name string) error {
	if info, err := os.Stat(name); err == nil && !info.IsDir() {
		return Refuse(unix.EEXIST, "%s exists, and is not a directory", name)
	}
	return os.MkdirAll(name, dirMode)
}

// Move renames, also across file systems, and makes the new name's parents.
func Move(ctx context.Context, from, to string) error {
	info, err := os.Lstat(from)
	switch {
	case err != nil:
		return err
	case from != to && within(to, from):
		return Refuse(unix.EINVAL, "%s cannot be moved into itself", from)
	}
	if err := os.MkdirAll(path.Dir(to), dirMode); err != nil {
		return err
	}
	if err = unix.Rename(from, to); errors.Is(err, unix.EXDEV) {
		return moveByCopy(ctx, from, to, info)
	}
	return failed("moving "+from+" to "+to, err)
}

// moveByCopy removes the original only once the whole copy has its name.
func moveByCopy(ctx context.Context, from, to string, info fs.FileInfo) error {
	if err := access(path.Dir(from), unix.W_OK); err != nil {
		return failed(from, err)
	}
	x := &extractor{ExtractOptions: ExtractOptions{KeepOwners: os.Geteuid() == 0}}
	if err := x.open(path.Dir(to)); err != nil {
		return err
	}
	defer x.close()
	draft := draftName(newPrefix)
	defer os.RemoveAll(path.Join(path.Dir(to), draft))
	if err := (walker{ctx: ctx, add: x.add}).visit(from, draft, info); err != nil {
		return err
	}
	if err := x.settle(""); err != nil {
		return err
	}
	if err := unix.Rename(path.Join(path.Dir(to), draft), to); err != nil {
		return failed("moving "+from+" to "+to, err)
	}
	return os.RemoveAll(from)
}

// access asks with the thread's effective ids.
func access(name string, mode uint32) error {
	return unix.Faccessat(unix.AT_FDCWD, name, mode, unix.AT_EACCESS)
}

// within reports whether name is dir or lies under it.
func within(name, dir string) bool {
	return dir == "/" || name == dir || (len(name) > len(dir) && name[len(dir)] == '/' && name[:len(dir)] == dir)
}
