package volume

import (
	"errors"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// answer carries out a guest's call, of which nothing is trusted.
func (s *session) answer(call *wire.VolumeCall) *wire.VolumeAnswer {
	answer, g := &wire.VolumeAnswer{Id: call.GetId()}, s.grants[call.GetMount()]
	run := func() *wire.VolumeAnswer {
		answer.Errno = errnoOf(s.dispatch(g, call, answer))
		return answer
	}
	switch {
	case g == nil:
		answer.Errno = int32(unix.ESTALE)
	case g.readOnly && isWrite(call):
		answer.Errno = int32(unix.EROFS)
	case harmfulTwice(call):
		s.once(&begun{Call: call.GetId()}, run)
	default:
		run()
	}
	return answer
}

// harmfulTwice leaves out appends, which have their own way with the journal.
func harmfulTwice(call *wire.VolumeCall) bool {
	switch call.GetOp() {
	case wire.VolumeOp_VOLUME_OP_OPEN:
		return call.GetFlags()&unix.O_TRUNC != 0
	case wire.VolumeOp_VOLUME_OP_CHANGE:
		return call.Size != nil
	}
	return changesName(call.GetOp())
}

// dispatch goes by the groups in which the operations are numbered.
func (s *session) dispatch(g *grant, call *wire.VolumeCall, answer *wire.VolumeAnswer) error {
	switch op := call.GetOp(); {
	case op < wire.VolumeOp_VOLUME_OP_STAT:
		return s.onName(g, call, answer)
	case op < wire.VolumeOp_VOLUME_OP_OPEN:
		return g.onNode(call, answer)
	}
	return s.onHandle(g, call, answer)
}

func errnoOf(err error) int32 {
	errno, isErrno := errors.AsType[unix.Errno](err)
	switch {
	case err == nil || isErrno:
	case errors.Is(err, errdefs.OverQuota):
		errno = unix.EDQUOT
	case errors.Is(err, errdefs.DiskFull):
		errno = unix.ENOSPC
	default:
		errno = unix.EIO
	}
	return int32(errno)
}

// isWrite reports whether a read-only mount refuses the call.
func isWrite(call *wire.VolumeCall) bool {
	switch call.GetOp() {
	case wire.VolumeOp_VOLUME_OP_OPEN:
		return call.GetAccess() != unix.O_RDONLY || call.GetFlags()&unix.O_TRUNC != 0
	case wire.VolumeOp_VOLUME_OP_CHANGE, wire.VolumeOp_VOLUME_OP_WRITE, wire.VolumeOp_VOLUME_OP_APPEND:
		return true
	}
	return changesName(call.GetOp())
}

func changesName(op wire.VolumeOp) bool {
	return op > wire.VolumeOp_VOLUME_OP_LOOKUP && op < wire.VolumeOp_VOLUME_OP_STAT
}

// accessOf also serves a handle from before a fork, whose child may only read.
func (g *grant) accessOf(call *wire.VolumeCall) int {
	if access := call.GetAccess(); !g.readOnly && (access == unix.O_WRONLY || access == unix.O_RDWR) {
		return int(access)
	}
	return unix.O_RDONLY
}

func (s *session) checkOpenFiles() error {
	count := 0
	for _, g := range s.grants {
		count += len(g.handles)
	}
	if count >= s.manager.parts.Limits.VolumeOpenFiles {
		return unix.ENFILE
	}
	return nil
}

// open gives the call's handle a file that was found.
func (s *session) open(g *grant, call *wire.VolumeCall, found *os.File, truncate bool) (*wire.VolumeAttr, error) {
	if err := s.checkOpenFiles(); err != nil {
		return nil, err
	}
	if truncate {
		if err := g.truncate(found, 0); err != nil {
			return nil, err
		}
	}
	file, err := reopen(found, unix.S_IFREG, g.accessOf(call))
	if err != nil {
		return nil, err
	}
	return g.keep(call.GetHandle(), file)
}

func (s *session) onHandle(g *grant, call *wire.VolumeCall, answer *wire.VolumeAnswer) error {
	id, op := call.GetHandle(), call.GetOp()
	if op == wire.VolumeOp_VOLUME_OP_CLOSE {
		if g.closeHandle(id); g.dropLocks(func(l lock) bool { return l.Handle == id }) {
			s.note()
		}
		return nil
	}
	if opening := op == wire.VolumeOp_VOLUME_OP_OPEN; opening || g.handles[id] == nil {
		found, err := g.findNode(call.GetNode())
		if err != nil {
			return err
		}
		defer found.Close()
		if answer.Attr, err = s.open(g, call, found, opening && call.GetFlags()&unix.O_TRUNC != 0); err != nil || opening {
			return err
		}
	}
	h := g.handles[id]
	switch op {
	case wire.VolumeOp_VOLUME_OP_READ:
		if call.GetSize() < 0 || call.GetSize() > wire.MaxVolumeData {
			return unix.EINVAL
		}
		data := make([]byte, call.GetSize())
		size, err := h.ReadAt(data, call.GetOffset())
		if answer.Data = data[:size]; errors.Is(err, io.EOF) {
			return nil
		}
		return err
	case wire.VolumeOp_VOLUME_OP_WRITE:
		return g.writeAt(h.File, call.GetData(), call.GetOffset())
	case wire.VolumeOp_VOLUME_OP_APPEND:
		// The journal is written while no other append can come between.
		return g.appendTo(h.File, call.GetData(), func(size int64, write func() error) (err error) {
			started := &begun{Call: call.GetId(), Mount: call.GetMount(), Node: call.GetNode(), From: uint64(size), To: uint64(size) + uint64(len(call.GetData()))}
			s.once(started, func() *wire.VolumeAnswer {
				err = write()
				return &wire.VolumeAnswer{Errno: errnoOf(err)}
			})
			return err
		})
	case wire.VolumeOp_VOLUME_OP_LOCK, wire.VolumeOp_VOLUME_OP_TEST_LOCK:
		wanted, err := lockOf(call, h.file)
		if err != nil {
			return err
		} else if op == wire.VolumeOp_VOLUME_OP_TEST_LOCK {
			answer.Lock = g.testLock(wanted)
			return nil
		}
		defer s.note()
		return g.setLock(wanted, call.GetLock().GetType() == unix.F_UNLCK)
	}
	return unix.ENOSYS
}

func (g *grant) onNode(call *wire.VolumeCall, answer *wire.VolumeAnswer) (err error) {
	var file *os.File
	if h := g.handles[call.GetHandle()]; h != nil {
		file = h.File
	} else if file, err = g.findNode(call.GetNode()); err == nil {
		defer file.Close()
	} else {
		return err
	}
	switch call.GetOp() {
	case wire.VolumeOp_VOLUME_OP_READLINK:
		target, err := readLink(file, "")
		answer.Data = []byte(target)
		return err
	case wire.VolumeOp_VOLUME_OP_LIST:
		return list(file, call, answer)
	case wire.VolumeOp_VOLUME_OP_SYNC:
		return syncFound(file)
	case wire.VolumeOp_VOLUME_OP_SPACE:
		answer.TotalBytes, answer.FreeBytes, err = g.space()
		return err
	case wire.VolumeOp_VOLUME_OP_CHANGE:
		if err := g.change(file, call); err != nil {
			return err
		}
	}
	answer.Attr, err = statAt(file, "")
	return err
}

func syncFound(found *os.File) error {
	file, err := reopen(found, unix.S_IFREG, unix.O_RDONLY)
	if errors.Is(err, unix.EISDIR) {
		file, err = reopen(found, unix.S_IFDIR, unix.O_RDONLY)
	}
	if err != nil {
		return err
	}
	defer file.Close()
	return file.Sync()
}

func (g *grant) change(file *os.File, call *wire.VolumeCall) (err error) {
	if call.Size != nil {
		err = g.truncate(file, call.GetSize())
	}
	if err == nil && call.Mode != nil {
		err = setMode(file, call.GetMode())
	}
	if err == nil && (call.Accessed != nil || call.Modified != nil) {
		err = setTimes(file, call.Accessed, call.Modified)
	}
	return err
}
