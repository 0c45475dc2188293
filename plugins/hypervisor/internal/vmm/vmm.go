package vmm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
)

// The names of a VMM's files in its directory, which is its working directory.
// They are the same for all, because a capture records them and reopens them as they are.
const (
	KernelFile    = "kernel"
	InitramfsFile = "initramfs"
	ImageFile     = "image"
	DiskFile      = "disk"
	MemoryFile    = "memory"
	StateFile     = "state"
	ControlSocket = "control.sock"
	ChannelSocket = "channel.sock"
)

// MaxReply bounds what a driver reads from a VMM in one exchange, since its guest may have taken it over.
const MaxReply = 1 << 20

// deathNotice is how long a failed call may precede the end of the VMM that failed it.
const deathNotice = 200 * time.Millisecond

// VMM is one instance's process and directory.
type VMM struct {
	record
	id, recordPath string
	recordFile     *os.File
	process        *process
	jails          *jails
	stoppedAt      time.Time
	prepared       prepared
	preparedLoad   preparedLoad
	sources        map[string]string
	trap           *jail.Trap
	// Control is a connection that the driver keeps from a pause to its resume, when every moment counts.
	Control io.Closer
	// MemoryAddress is where the process has mapped the guest's memory, once a driver has looked.
	MemoryAddress int64
	// MayHaveForgotten says that an earlier run of the plugin may have taken a diff, and died before its answer.
	MayHaveForgotten bool
	// Tracking is for a driver whose VMM does not track writes by itself.
	Tracking Tracking
	// Unwritten is set by a driver whose capture holds the memory, and has not created its file.
	Unwritten func(path string) error
}

// Tracking says whether the host's kernel notes a guest's writes.
type Tracking int

// The values of Tracking.
const (
	Untried Tracking = iota
	Tracked
	Untrackable
)

// Stopping notes the start of a pause.
func (v *VMM) Stopping() {
	if v.stoppedAt.IsZero() {
		v.stoppedAt = time.Now()
	}
}

// HangUp closes Control, if there is one.
func (v *VMM) HangUp() {
	if v.Control != nil {
		v.Control.Close()
		v.Control = nil
	}
}

// Path returns the path of a file in the VMM's directory.
func (v *VMM) Path(name string) string { return filepath.Join(v.Dir, name) }

// Pid returns the process's id.
func (v *VMM) Pid() int { return v.Process.Pid }

// Source returns the host's path of a file that the VMM knows by a fixed name.
func (v *VMM) Source(name string) string { return cmp.Or(v.sources[name], v.Path(name)) }

// link gives each target its fixed name in the directory. A jail has mounts for that.
func (v *VMM) link(machine *hypervisor.Machine, targets map[string]string) error {
	targets[ImageFile], targets[DiskFile] = machine.GetImage(), machine.GetDisk()
	v.sources = map[string]string{}
	for name, target := range targets {
		// QEMU would create a missing memory file, and run a guest on zeros.
		if _, err := os.Stat(target); err != nil {
			return errdefs.NotFound.Errorf("the guest's %s: %w", name, err)
		}
		// A full capture reads the memory file, also under a later run of the plugin.
		if v.Jailed() && name != MemoryFile {
			v.sources[name] = target
			continue
		}
		// A hard link where possible, since a cached memory file may be evicted while it is mapped.
		if name == MemoryFile && os.Link(target, v.Path(name)) == nil {
			continue
		}
		if err := os.Symlink(target, v.Path(name)); err != nil && !errors.Is(err, os.ErrExist) {
			return err
		}
	}
	return nil
}

// Command is how a VMM is started.
type Command struct {
	Args []string
	// Inherited become descriptors 3 and up.
	Inherited []*os.File
	// InheritsTap adds the link's tap to those. Its frames have no header.
	InheritsTap bool
	// HoldAt, unless it is 0, is the ioctl at which WhileHeld finds it.
	HoldAt uint32
	// Suspended stops the process before it has used any CPU to speak of.
	Suspended bool
	// Unjailed applies where there is no jail.
	Unjailed syscall.SysProcAttr

	// The rest applies in a jail, which holds the Files of these names at first.
	Files []string
	// MakesSockets lets it create files in its working directory, until Settle.
	MakesSockets bool
	// Tap is a device that it opens, or makes, by this name.
	Tap string
	// OpensMemoryToWrite is for a VMM that insists on that. It is given a read-only descriptor instead.
	OpensMemoryToWrite bool
}

// Start runs the VMM in a session of its own. It inherits nothing of the plugin, so that it can outlive it.
func (v *VMM) Start(command Command) error {
	inputPath := os.DevNull
	if v.Jailed() && command.OpensMemoryToWrite {
		inputPath = v.Path(MemoryFile)
	}
	input, err := os.Open(inputPath)
	if err != nil {
		return err
	}
	defer input.Close()
	log, err := v.OpenLog()
	if err != nil {
		return err
	}
	defer log.Close()
	descriptors := []uintptr{input.Fd(), log.Fd(), log.Fd()}
	for _, file := range command.Inherited {
		descriptors = append(descriptors, file.Fd())
	}
	args, attr := command.Args, command.Unjailed
	if v.Jailed() {
		attr = syscall.SysProcAttr{}
	}
	attr.Setsid = true
	joinGroups, release, err := enterGroups(v.Cgroups, &attr)
	if err != nil {
		return err
	}
	defer release()
	if v.Trapped = command.HoldAt != 0; v.Trapped {
		v.trap = &jail.Trap{Request: command.HoldAt}
	}
	var pid int
	if process := (syscall.ProcAttr{Dir: v.Dir, Files: descriptors, Sys: &attr}); v.Jailed() {
		pid, err = v.startJailed(command, process)
	} else {
		err = v.inLinkNamespace(func() (err error) {
			closeTap, err := jail.InheritTap(&process, v.inheritedTap(command))
			if err != nil {
				return err
			}
			defer closeTap()
			if v.Trapped {
				err = v.trap.Install()
			}
			if err == nil {
				pid, err = syscall.ForkExec(args[0], args, &process)
			}
			return err
		})
	}
	if err != nil {
		return fmt.Errorf("starting %s: %w", args[0], err)
	}
	if v.Suspended = command.Suspended; v.Suspended {
		_ = unix.Kill(pid, unix.SIGSTOP)
	}
	if v.Process, err = identify(pid); err == nil {
		err = errors.Join(v.save(), joinGroups(pid))
	}
	if err == nil && !v.watch(true) {
		err = errors.New("cannot watch the VMM: forkd needs Linux 5.3 or later, and a free file descriptor")
	}
	if err != nil {
		_ = unix.Kill(pid, unix.SIGKILL) // an unreaped child keeps its pid
		_, _ = unix.Wait4(pid, nil, 0, nil)
	}
	return err
}

func (v *VMM) inheritedTap(command Command) string {
	if command.InheritsTap {
		return v.Link.Tap
	}
	return ""
}

// WhileHeld runs call, which takes the VMM past its HoldAt, and runs work while it is held there.
// Without a HoldAt it runs call alone.
func (v *VMM) WhileHeld(call, work func() error) error {
	if !v.Trapped {
		return call()
	}
	return v.trap.During(call, work)
}

func (v *VMM) watch(isChild bool) bool {
	if v.process = attach(v.Process, isChild); v.process != nil {
		go trimLog(v.process.ended, v.Path(hypervisor.LogName))
	}
	return v.process != nil
}

// Ended is closed when the process has ended. Call it only after Start.
func (v *VMM) Ended() <-chan struct{} { return v.process.ended.Done() }

// AtEnd is as context.AfterFunc. Call it only after Start.
func (v *VMM) AtEnd(do func()) (stop func() bool) { return context.AfterFunc(v.process.ended, do) }

func (v *VMM) obituary() string {
	manner := errGone
	if v.process != nil {
		manner = context.Cause(v.process.ended)
	}
	if tail, panicked := logTail(v.Path(hypervisor.LogName)); panicked {
		return "the guest's kernel panicked:\n" + tail
	} else if tail != "" {
		return fmt.Sprintf("%v; its log ends:\n%s", manner, tail)
	}
	return manner.Error()
}

// explain adds the VMM's last words to an error, if it has died.
func (v *VMM) explain(err error) error {
	if err == nil || v.process == nil {
		return err
	}
	select {
	case <-v.Ended():
		return fmt.Errorf("%w: %s", err, v.obituary())
	case <-time.After(deathNotice):
		return err
	}
}
