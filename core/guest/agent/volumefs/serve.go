// Package volumefs is the guest's side of shared volumes: a FUSE file system
// whose every operation is a call to the host. Nodes and handles live here, and
// each call carries all that the host needs to find its file again.
package volumefs

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hanwen/go-fuse/v2/fuse"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	mountFlags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOATIME
	// gcPercent is for a small heap through which all data passes.
	gcPercent = 200
)

// Send writes a frame in one piece, so that several goroutines can share a file.
func Send(socket *os.File, frame *wire.VolumeFrame) error {
	size := proto.Size(frame)
	encoded := protowire.AppendVarint(make([]byte, 0, size+protowire.SizeVarint(uint64(size))), uint64(size))
	encoded, err := proto.MarshalOptions{UseCachedSize: true}.MarshalAppend(encoded, frame)
	if err == nil {
		_, err = socket.Write(encoded)
	}
	return err
}

// host is the way to the host, through the agent, and the mounts that it has ordered.
type host struct {
	socket *os.File
	// lastID numbers calls and handles, from where no earlier process did.
	lastID  atomic.Uint64
	waiting sync.Map

	// mu is held through each order.
	mu      sync.Mutex
	mounted []*fileSystem
}

// call waits for as long as the host takes, since a call that was given up might yet be carried out.
func (h *host) call(call *wire.VolumeCall) *wire.VolumeAnswer {
	call.Id = h.lastID.Add(1)
	answered := make(chan *wire.VolumeAnswer, 1)
	h.waiting.Store(call.Id, answered)
	if Send(h.socket, &wire.VolumeFrame{Content: &wire.VolumeFrame_Call{Call: call}}) != nil {
		return &wire.VolumeAnswer{Errno: int32(unix.EIO)}
	}
	return <-answered
}

// Serve takes orders and answers from the agent until that hangs up.
func Serve(socket *os.File) error {
	debug.SetGCPercent(gcPercent)
	h := &host{socket: socket}
	h.lastID.Store(rand.Uint64() >> 1)
	for frames := bufio.NewReader(socket); ; {
		frame := new(wire.VolumeFrame)
		if err := protodelim.UnmarshalFrom(frames, frame); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if answer := frame.GetAnswer(); answer == nil {
			go h.obey(frame)
		} else if answered, ok := h.waiting.LoadAndDelete(answer.GetId()); ok {
			answered.(chan *wire.VolumeAnswer) <- answer
		}
	}
}

func (h *host) obey(order *wire.VolumeFrame) {
	h.mu.Lock()
	defer h.mu.Unlock()
	done := &wire.VolumeFrame_Done{}
	if order.GetFlush() != nil {
		for _, fs := range h.mounted {
			fs.flushMappings()
		}
	} else if err := h.reconcile(order.GetMounts()); err != nil {
		done.Done = err.Error()
	}
	_ = Send(h.socket, &wire.VolumeFrame{Content: done})
}

// reconcile keeps the mounts that are still wanted, with their open files.
func (h *host) reconcile(wanted *wire.Mounts) error {
	h.mounted = slices.DeleteFunc(h.mounted, func(fs *fileSystem) bool {
		unwanted := !slices.ContainsFunc(wanted.GetMounts(), fs.is)
		if unwanted {
			_ = unix.Unmount(fs.path, unix.MNT_DETACH)
		}
		return unwanted
	})
	for _, mount := range wanted.GetMounts() {
		at := slices.IndexFunc(h.mounted, func(fs *fileSystem) bool { return fs.is(mount) })
		if at < 0 {
			fs, err := h.mount(mount)
			if err != nil {
				return fmt.Errorf("volumes: cannot mount %s at %s: %w", mount.GetLabel(), mount.GetPath(), err)
			}
			at, h.mounted = len(h.mounted), append(h.mounted, fs)
		}
		fs := h.mounted[at]
		if !wanted.GetKeepLocks() {
			fs.loseLocks()
		}
		fs.setReadOnly(mount.GetReadOnly())
	}
	return nil
}

func (h *host) mount(mount *wire.Mount) (*fileSystem, error) {
	if _, err := os.Stat(mount.GetPath()); errors.Is(err, unix.ENOTCONN) { // an earlier process's
		_ = unix.Unmount(mount.GetPath(), unix.MNT_DETACH)
	}
	if err := os.MkdirAll(mount.GetPath(), 0o755); err != nil {
		return nil, err
	}
	fs := newFileSystem(h, mount)
	server, err := fuse.NewServer(fs, mount.GetPath(), &fuse.MountOptions{
		Name: "forkd", FsName: mount.GetLabel(), AllowOther: true, DirectMountStrict: true, DirectMountFlags: mountFlags,
		MaxWrite: wire.MaxVolumeData, EnableLocks: true, DisableXAttrs: true, DisableSplice: true,
		ExtraCapabilities: fuse.CAP_ATOMIC_O_TRUNC | fuse.CAP_DIRECT_IO_ALLOW_MMAP,
	})
	if err != nil {
		return nil, err
	}
	fs.server = server
	go server.Serve()
	return fs, nil
}

func (fs *fileSystem) is(mount *wire.Mount) bool { return fs.key == mount.GetKey() }

// setReadOnly only lets programs know. It fails while a file is open for writing, and the host refuses in any case.
func (fs *fileSystem) setReadOnly(readOnly bool) {
	flags := uintptr(mountFlags | unix.MS_REMOUNT | unix.MS_BIND)
	if readOnly {
		flags |= unix.MS_RDONLY
	}
	if readOnly != fs.readOnly && unix.Mount("", fs.path, "", flags, "") == nil {
		fs.readOnly = readOnly
	}
}
