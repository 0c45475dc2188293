package agent

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/agent/tree"
	"github.com/forkd/forkd/core/guest/wire"
)

// runFileJob carries out a file operation inside the agent, since an image need have no tools.
// Input that was cut off ends in an error, not in io.EOF.
func (s *server) runFileJob(j *job, op *wire.FileOp, input io.ReadCloser) {
	defer input.Close()
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	go func() {
		select {
		case <-j.stopped:
		case <-ctx.Done():
		}
		cancel()
	}()

	output := bufio.NewWriterSize(j, pipeReadSize)
	within, err := s.services.find(op.GetService())
	if err != nil {
		err = files.Refuse(unix.EINVAL, "%v", err)
	} else {
		op.User, op.Dir = within.userOr(op.GetUser()), within.dirOr(op.GetDir())
		err = within.enter(func() error { return runAsUser(ctx, op, input, output) })
	}
	// A failure drops what is buffered, so that the host can often report it before any output.
	if err == nil {
		err = output.Flush()
	}
	if err != nil {
		errno, _ := errors.AsType[syscall.Errno](err)
		j.finish(&wire.Exit{Code: 1, Failure: files.Explain(err), Errno: int32(errno)})
		return
	}
	j.finish(&wire.Exit{HasResult: true})
}

func runAsUser(ctx context.Context, op *wire.FileOp, input io.Reader, output *bufio.Writer) error {
	who, err := findAccount(op.GetUser())
	if err != nil {
		return files.Refuse(unix.EINVAL, "%v", err)
	}
	resolve := func(name []byte) string { return who.resolve(op.GetDir(), string(name)) }
	if tree.Handles(op) { // as root, since it keeps every file's owner
		return tree.Disk{Written: upperPath}.Do(ctx, resolve(op.GetPath()), op, input, output)
	}
	return who.impersonate(op.GetDetail() != "", func() error { return runFileOp(ctx, op, resolve, input, output) })
}

func runFileOp(ctx context.Context, op *wire.FileOp, resolve func([]byte) string, input io.Reader, output *bufio.Writer) error {
	name := resolve(op.GetPath())
	switch op.GetAction() {
	case wire.FileAction_FILE_ACTION_READ:
		return files.Read(ctx, name, output)
	case wire.FileAction_FILE_ACTION_WRITE:
		if op.GetDetail() != "" {
			return files.WriteOpenly(name, op.GetDetail(), op.GetAttributes(), input)
		}
		return files.Write(name, op.Mode, input)
	case wire.FileAction_FILE_ACTION_STAT:
		return files.Stat(name, op.GetFollow(), op.GetDetail(), output)
	case wire.FileAction_FILE_ACTION_LIST:
		return files.List(name, op.GetDetail(), output)
	case wire.FileAction_FILE_ACTION_REMOVE:
		return files.Remove(name)
	case wire.FileAction_FILE_ACTION_MOVE:
		return files.Move(ctx, name, resolve(op.GetTo()))
	case wire.FileAction_FILE_ACTION_MKDIR:
		return files.Mkdir(name)
	case wire.FileAction_FILE_ACTION_WATCH:
		if op.GetDetail() == "" {
			input = nil
		}
		return files.Watch(ctx, name, op.GetRecursive(), input, output)
	case wire.FileAction_FILE_ACTION_ARCHIVE:
		return files.Archive(ctx, name, output)
	case wire.FileAction_FILE_ACTION_EXTRACT:
		return files.Extract(name, input, files.ExtractOptions{KeepOwners: op.GetKeepOwners(), Layer: op.GetLayer(), Copy: op.GetCopy()})
	case wire.FileAction_FILE_ACTION_EXPORT:
		return files.Export(ctx, name, output)
	}
	return errTooOld
}

// resolve makes name absolute, from the directory in which a command would start.
func (a account) resolve(dir, name string) string {
	switch {
	case path.IsAbs(name):
		return clean(name)
	case name == "~" || strings.HasPrefix(name, "~/"):
		return clean(a.home + name[1:])
	}
	return clean(a.workingDir(dir) + "/" + name)
}

// clean is path.Clean, except that ".." after a link leaves the link's target, as it does for a command.
func clean(name string) string {
	at := "/"
	for part := range strings.SplitSeq(name, "/") {
		if part == ".." {
			if target, err := filepath.EvalSymlinks(at); err == nil {
				at = target
			}
		}
		at = path.Join(at, part)
	}
	return at
}

// impersonate runs work on a thread that has the account's rights alone. Goroutines that work starts do not have them.
// If it is privileged, the account only owns what work makes, and root's rights stay.
func (a account) impersonate(privileged bool, work func() error) error {
	if a.credential == nil {
		return work()
	}
	groups := make([]int, len(a.credential.Groups))
	for i, group := range a.credential.Groups {
		groups[i] = int(group)
	}
	runtime.LockOSThread()
	defer func() {
		if err := errors.Join(setEffective(unix.SYS_SETRESUID, 0), setEffective(unix.SYS_SETRESGID, 0), unix.Setgroups(rootGroups)); err != nil {
			log.Printf("taking back root's rights: %v", err)
			return // a thread that stays locked ends with its goroutine
		}
		runtime.UnlockOSThread()
	}()
	err := errors.Join(unix.Setgroups(groups), setEffective(unix.SYS_SETRESGID, a.credential.Gid), setEffective(unix.SYS_SETRESUID, a.credential.Uid))
	if err == nil && privileged {
		err = raiseCapabilities()
	}
	if err != nil {
		return fmt.Errorf("acting as %s: %w", a.name, err)
	}
	return work()
}

// raiseCapabilities takes back those that a change of this thread's effective user has lowered.
func raiseCapabilities() error {
	header, sets := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	sets[0].Effective, sets[1].Effective = sets[0].Permitted, sets[1].Permitted
	return unix.Capset(&header, &sets[0])
}

// setEffective changes this thread's id. The library's calls would change every thread's.
func setEffective(call uintptr, id uint32) error {
	const unchanged = ^uint32(0)
	if id == unchanged {
		return unix.EINVAL
	}
	if _, _, errno := unix.RawSyscall(call, uintptr(unchanged), uintptr(id), uintptr(unchanged)); errno != 0 {
		return errno
	}
	return nil
}
