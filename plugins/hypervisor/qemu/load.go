package qemu

import (
	"bytes"
	"context"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// The state of xen-save-devices-state has no configuration section.
var incomingArgs = []string{"-global", "migration.send-configuration=off", "-incoming", "fd:6"}

// load is a QEMU that waits for its device state. That comes through a pipe, which every version takes.
type load struct {
	*driver
	vmm     *vmm.VMM
	request *hypervisor.LoadRequest
	state   []byte
	pipe    *os.File
}

func (d *driver) startLoad(v *vmm.VMM, request *hypervisor.LoadRequest, suspended bool) (*load, error) {
	state, err := os.ReadFile(v.Source(vmm.StateFile))
	if err != nil {
		return nil, err
	}
	incoming, pipe, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	if err := d.start(v, request.GetMachine(), vmm.Command{Args: incomingArgs, Inherited: []*os.File{incoming}, Suspended: suspended}); err != nil {
		pipe.Close()
		return nil, err
	}
	return &load{d, v, request, state, pipe}, nil
}

func (d *driver) Load(ctx context.Context, v *vmm.VMM, request *hypervisor.LoadRequest) error {
	l, err := d.startLoad(v, request, false)
	if err != nil {
		return err
	}
	return l.finish(ctx)
}

func (d *driver) PrepareLoad(v *vmm.VMM, request *hypervisor.LoadRequest) (func(context.Context) error, error) {
	l, err := d.startLoad(v, request, true)
	if err != nil {
		return nil, err
	}
	if l.isRoutine() {
		_, err = l.pipe.Write(l.state)
		return func(context.Context) error { return nil }, errors.Join(err, l.pipe.Close())
	}
	forget := v.AtEnd(func() { l.pipe.Close() })
	return func(ctx context.Context) error {
		forget()
		return l.finish(ctx)
	}, nil
}

func (l *load) finish(ctx context.Context) error {
	defer l.pipe.Close()
	feed := func() {
		awaitLink(ctx, l.vmm.Link)
		_, _ = l.pipe.Write(l.state) // QEMU reports a state that is cut short
		l.pipe.Close()
	}
	pieces := memory.DecodePieces(l.request.GetSource().GetPatches())
	if len(pieces) == 0 && !l.yama {
		go feed()
		err := withMonitor(ctx, l.vmm, (*monitor).awaitRunning)
		if err == nil {
			l.lastLoaded.Store(new(l.state))
		}
		return err
	}
	// They are read while QEMU starts. Once its monitor answers, it has mapped the memory.
	patches, err := vmm.ReadPatches(pieces)
	if err != nil {
		return err
	}
	return withMonitor(ctx, l.vmm, func(m *monitor) error {
		if _, err := m.running(); err != nil {
			return err
		}
		l.admitSuccessors(l.vmm.Pid())
		if err := patches.Apply(l.vmm.Pid(), l.request.GetMachine().GetMemoryMib()<<20); err != nil {
			return err
		}
		go feed()
		return m.awaitRunning()
	})
}

// isRoutine reports whether the load can be left to itself, which spares the plugin four wake-ups by the monitor: a sibling
// has loaded this state, and all of it fits in the pipe. The channel holds the first request meanwhile, and Wait reports a failure.
func (l *load) isRoutine() bool {
	var capacity int
	if raw, err := l.pipe.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { capacity, _ = unix.FcntlInt(fd, unix.F_GETPIPE_SZ, 0) })
	}
	last := l.lastLoaded.Load()
	return !l.yama && last != nil && bytes.Equal(*last, l.state) && len(l.state) <= capacity &&
		len(l.request.GetSource().GetPatches()) == 0 && l.vmm.Link.Kind != network.LinkKind_LINK_KIND_ENDPOINT
}
