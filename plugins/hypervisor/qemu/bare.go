package qemu

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/plugins/hypervisor/bare"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// Bare takes the settings of New.
func Bare(settings map[string]string) (bare.Restore, error) {
	d := &driver{program: settings["path"]}
	_, err := d.Probe()
	return d.restoreBare, err
}

// restoreBare does not wait for QEMU, which has its sockets and state from the start.
func (d *driver) restoreBare(_ context.Context, guest bare.Guest) (*bare.VM, error) {
	control, controlErr := fsutil.ListenUnix(guest.Path(vmm.ControlSocket))
	channel, channelErr := fsutil.ListenUnix(guest.Path(vmm.ChannelSocket))
	state, stateErr := os.Open(guest.State)
	console, consoleErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	files := []*os.File{control, channel, console, state}
	for _, file := range files {
		defer file.Close()
	}
	if err := errors.Join(controlErr, channelErr, stateErr, consoleErr); err != nil {
		return nil, err
	}
	args := append(d.commandLine(guest.Machine, noLink), incomingArgs...)
	filter := slices.Index(args, "-sandbox")
	cmd := exec.Command(args[0], slices.Delete(args, filter, filter+2)[1:]...)
	cmd.Dir, cmd.ExtraFiles, cmd.SysProcAttr = guest.Dir, files, &syscall.SysProcAttr{Setpgid: true}
	diff := func(ctx context.Context, dir string) (time.Duration, error) {
		return diffBare(ctx, guest, cmd.Process.Pid, dir)
	}
	return &bare.VM{Process: cmd, Channel: guest.Path(vmm.ChannelSocket), Diff: diff}, cmd.Start()
}

func diffBare(ctx context.Context, guest bare.Guest, pid int, dir string) (took time.Duration, err error) {
	memory, err := findMapping(pid, guest.Machine.GetMemoryMib()<<20)
	if err != nil {
		return 0, err
	}
	pages, err := os.Create(filepath.Join(dir, vmm.MemoryFile))
	if err != nil {
		return 0, err
	}
	defer pages.Close()
	v := &vmm.VMM{}
	v.Dir = guest.Dir
	err = withMonitor(ctx, v, func(m *monitor) error {
		began := time.Now()
		if err := m.execute("stop", nil, nil); err != nil {
			return err
		}
		copied := make(chan error, 1)
		go func() {
			extents, err := memory.writtenPages()
			copied <- errors.Join(err, memory.copyTo(pages, extents))
		}()
		err := errors.Join(m.saveDevices(filepath.Join(dir, vmm.StateFile)), <-copied, m.execute("cont", nil, nil))
		took = time.Since(began)
		return err
	})
	return took, err
}
