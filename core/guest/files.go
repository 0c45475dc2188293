package guest

import (
	"cmp"
	"context"
	"errors"
	"io"
	"path"
	"strings"
	"syscall"
	"unicode/utf8"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// KeepMode lets a file keep its mode, and gives a new one 0644.
	KeepMode = ^uint32(0)
	// maxPath is Linux's limit.
	maxPath = 4095
	// maxRecord bounds an entry or an event, which has at most two paths.
	maxRecord = 16 << 10
)

// files are the operations on a guest's files, each of which is a job.
type files struct{ jobs }

// Path names a file in the guest, and who acts on it.
type Path struct {
	// Name may be any bytes. "~" at its start is the user's home.
	Name string
	// Dir is what a relative name resolves against. Dir, User and Service are as in Command.
	Dir, User, Service string
	// Detail is as in a wire.FileOp.
	Detail string
}

// ExtractOptions say how much of an archive to believe.
type ExtractOptions struct {
	// KeepOwners takes owners and setuid bits from the archive. Otherwise all belongs to the user.
	KeepOwners bool
	// Layer applies the archive as a layer of an OCI image, and skips what lies on the running
	// guest's own mounts and links. It implies KeepOwners.
	Layer bool
	// Copy applies it as a Dockerfile's COPY, which is a layer that removes nothing and follows links to directories.
	Copy bool
}

// ReadFile copies a regular file to output.
func (c files) ReadFile(ctx context.Context, target Path, output io.Writer) error {
	return c.fileJob(ctx, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_READ}, nil, output)
}

// WriteFile makes or replaces a file, and its parents. If content fails, the old file stays.
// The mode is chmod's, or KeepMode.
func (c files) WriteFile(ctx context.Context, target Path, mode uint32, content io.Reader) error {
	op := &wire.FileOp{}
	if mode != KeepMode {
		op.Mode = &mode
	}
	return c.writeFile(ctx, target, op, content)
}

// WriteOpenly is WriteFile for a target with Detail. A new file can be seen while it is written, and goes if content fails.
func (c files) WriteOpenly(ctx context.Context, target Path, attributes map[string]string, content io.Reader) error {
	return c.writeFile(ctx, target, &wire.FileOp{Attributes: attributes}, content)
}

func (c files) writeFile(ctx context.Context, target Path, op *wire.FileOp, content io.Reader) error {
	if op.Action = wire.FileAction_FILE_ACTION_WRITE; strings.HasSuffix(target.Name, "/") {
		return FileErrorf(syscall.EISDIR, "path: %.300q names a directory, not a file", target.Name)
	}
	return c.fileJob(ctx, target, op, content, nil)
}

// Archive writes a tar of a directory's contents.
func (c files) Archive(ctx context.Context, target Path, output io.Writer) error {
	return c.fileJob(ctx, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_ARCHIVE}, nil, output)
}

// Export writes a tar of all that an absolute glob matches, under their whole paths, as an image would hold them.
func (c files) Export(ctx context.Context, pattern string, output io.Writer) error {
	return c.fileJob(ctx, Path{Name: pattern}, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_EXPORT}, nil, output)
}

// Extract unpacks an uncompressed tar in a directory, which it makes if need be, and writes
// nothing outside it. It succeeds only after reading archive to its end.
func (c files) Extract(ctx context.Context, target Path, archive io.Reader, options ExtractOptions) error {
	op := &wire.FileOp{Action: wire.FileAction_FILE_ACTION_EXTRACT, KeepOwners: options.KeepOwners, Layer: options.Layer, Copy: options.Copy}
	return c.fileJob(ctx, target, op, archive, nil)
}

// Stat describes a file. With follow, that is the one that a link leads to.
func (c files) Stat(ctx context.Context, target Path, follow bool) (entry *wire.FileEntry, err error) {
	op := &wire.FileOp{Action: wire.FileAction_FILE_ACTION_STAT, Follow: follow}
	err = c.fileJob(ctx, target, op, nil, decoding(func(found *wire.FileEntry) error {
		entry = found
		return nil
	}))
	if err == nil && entry == nil {
		err = errBadRecord
	}
	return entry, err
}

// ListDir calls each for every name in a directory.
func (c files) ListDir(ctx context.Context, target Path, each func(*wire.FileEntry) error) error {
	return c.fileJob(ctx, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_LIST}, nil, decoding(each))
}

// Watch calls each for every change to a file or in a directory. It ends only with an error.
func (c files) Watch(ctx context.Context, target Path, recursive bool, each func(*wire.FileEvent) error) error {
	return c.WatchAs(ctx, 0, target, recursive, each)
}

// WatchAs is Watch under a job's id, for FlushWatch.
func (c files) WatchAs(ctx context.Context, job uint64, target Path, recursive bool, each func(*wire.FileEvent) error) error {
	return c.namedFileJob(ctx, job, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_WATCH, Recursive: recursive}, nil, decoding(each))
}

// FlushWatch has a watch with Detail send READY after all events so far.
func (c files) FlushWatch(ctx context.Context, job uint64) error {
	_, err := c.Feed(ctx, job, Input{Data: []byte{0}})
	return err
}

// Remove deletes a file, a link, or a directory with all in it.
func (c files) Remove(ctx context.Context, target Path) error {
	if base := path.Base(target.Name); target.Name != "" && (base == "." || base == "..") {
		return errdefs.Invalid.Errorf(`path: %.300q ends in "." or "..": name the directory to remove`, target.Name)
	}
	return c.fileJob(ctx, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_REMOVE}, nil, nil)
}

// Move gives a file or directory the new name to, and makes that name's parents.
func (c files) Move(ctx context.Context, from Path, to string) error {
	if err := errors.Join(CheckPath("from", from.Name), CheckPath("to", to)); err != nil {
		return err
	}
	return c.fileJob(ctx, from, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_MOVE, To: []byte(to)}, nil, nil)
}

// Mkdir makes a directory and its parents. It may exist already.
func (c files) Mkdir(ctx context.Context, target Path) error {
	return c.fileJob(ctx, target, &wire.FileOp{Action: wire.FileAction_FILE_ACTION_MKDIR}, nil, nil)
}

// CheckPath refuses a name that no file can have.
func CheckPath(field, name string) error {
	switch {
	case name == "":
		return errdefs.Invalid.Errorf("%s must name a file or directory", field)
	case len(name) > maxPath:
		return errdefs.Invalid.Errorf("%s: %.60q… is over Linux's limit of %d bytes", field, name, maxPath)
	}
	return CheckText(field, name)
}

func (c files) fileJob(ctx context.Context, target Path, op *wire.FileOp, input io.Reader, output io.Writer) error {
	return c.namedFileJob(ctx, 0, target, op, input, output)
}

// namedFileJob uses neither input nor output, each of which may be nil, after its return.
// If one fails, the job is stopped with its input cut off.
func (c files) namedFileJob(ctx context.Context, job uint64, target Path, op *wire.FileOp, input io.Reader, output io.Writer) error {
	if err := errors.Join(CheckPath("path", target.Name), CheckText("user", target.User), CheckService(target.Service)); err != nil {
		return err
	}
	if !utf8.ValidString(target.User) {
		return errdefs.Invalid.Errorf("user: %.60q is not UTF-8", target.User)
	}
	op.Path, op.Dir, op.User, op.Service, op.Detail = []byte(target.Name), target.Dir, target.User, target.Service, target.Detail
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	sink := Sink{Live: op.GetAction() == wire.FileAction_FILE_ACTION_WATCH, Write: func(_ wire.Stream, data []byte) {
		if output != nil && ctx.Err() == nil {
			if _, err := output.Write(data); err != nil {
				cancel(err)
			}
		}
	}}
	exit, err := c.runJob(ctx, &wire.Start{Job: job, Work: &wire.Start_File{File: op}, Fed: input != nil}, input, sink)
	if err := cmp.Or(context.Cause(ctx), err); err != nil || exit.GetHasResult() {
		return err
	}
	return FileErrorf(syscall.Errno(exit.GetErrno()), "%.4096s", exit.GetFailure())
}

// FileErrorf formats the error of a file operation that failed with errno.
func FileErrorf(errno syscall.Errno, format string, args ...any) error {
	return errnoNames[errno].Mark(errnoClass(errno).Errorf(format, args...))
}

// errnoNames has the failures that are about the file, and not about the guest.
var errnoNames = map[syscall.Errno]errdefs.Errno{
	syscall.EACCES: "EACCES", syscall.EPERM: "EPERM", syscall.EROFS: "EROFS", syscall.EISDIR: "EISDIR", syscall.ENOTDIR: "ENOTDIR",
	syscall.ENOENT: "ENOENT", syscall.EEXIST: "EEXIST", syscall.ENOTEMPTY: "ENOTEMPTY", syscall.EBUSY: "EBUSY", syscall.ETXTBSY: "ETXTBSY",
	syscall.ELOOP: "ELOOP", syscall.ENAMETOOLONG: "ENAMETOOLONG", syscall.ENOSPC: "ENOSPC", syscall.EDQUOT: "EDQUOT",
}

func errnoClass(errno syscall.Errno) errdefs.Class {
	switch errno {
	case syscall.ENOENT:
		return errdefs.NotFound
	case syscall.EEXIST, syscall.ENOTEMPTY, syscall.EBUSY, syscall.ETXTBSY:
		return errdefs.Conflict
	case syscall.ENOSPC, syscall.EDQUOT:
		return errdefs.DiskFull
	case syscall.E2BIG, syscall.EFBIG:
		return errdefs.TooLarge
	case 0, syscall.EIO, syscall.ENOMEM, syscall.EMFILE, syscall.ENFILE:
		return errdefs.Unavailable
	}
	return errdefs.Invalid
}

var errBadRecord = errdefs.Unavailable.Errorf("the guest sent a malformed description of a file")

// records splits output into messages, each of which follows its length.
type records struct {
	unread []byte
	each   func([]byte) error
}

func decoding[Message any, Pointer interface {
	*Message
	proto.Message
}](each func(Pointer) error) *records {
	return &records{each: func(record []byte) error {
		message := Pointer(new(Message))
		if proto.Unmarshal(record, message) != nil {
			return errBadRecord
		}
		return each(message)
	}}
}

func (r *records) Write(data []byte) (int, error) {
	r.unread = append(r.unread, data...)
	for {
		record, size := protowire.ConsumeBytes(r.unread)
		if size > maxRecord || (size < 0 && len(r.unread) > maxRecord) {
			return 0, errBadRecord
		} else if size < 0 {
			return len(data), nil
		}
		if err := r.each(record); err != nil {
			return 0, err
		}
		r.unread = r.unread[size:]
	}
}
