package vmm

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
)

const (
	// jailDir is the one part of a VMM's directory that its jail holds, if the VMM makes its own sockets.
	jailDir = "jail"
	// These are paths in a jail.
	captureDir             = "/capture"
	stateSlot, memorySlot  = captureDir + "/" + StateFile, captureDir + "/" + MemoryFile
	closedMode, openedMode = 0o710, 0o730

	nobody = 65534
)

// jails has no template on a host where none can be made.
type jails struct{ template *jail.Template }

// probe runs the VMM in a jail, and notes the outcome in info.
func (j *jails) probe(scratch string, contents jail.Contents, info *hypervisor.Info) {
	contents.Slots = []string{stateSlot, memorySlot}
	for _, name := range []string{KernelFile, InitramfsFile, ImageFile, DiskFile} {
		contents.Slots = append(contents.Slots, path.Join(jail.WorkDir, name))
	}
	template, err := jail.NewTemplate(scratch, contents)
	if err == nil {
		if err = tryJail(template, scratch); err != nil {
			template.Close()
			err = fmt.Errorf("%s does not run in one: %w", contents.Program, err)
		}
	}
	if info.Confines = err == nil; info.Confines {
		j.template = template
	} else {
		info.ConfinementNote = err.Error()
	}
}

func tryJail(template *jail.Template, scratch string) error {
	dir, err := os.MkdirTemp(scratch, ".probe-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	if err := setDirMode(dir, nobody, closedMode); err != nil {
		return err
	}
	output, writer, err := os.Pipe()
	if err != nil {
		return err
	}
	defer output.Close()
	pid, err := template.Start(jail.Cell{User: jail.User{UID: nobody, GID: nobody}, Dir: dir}, []string{"--version"},
		syscall.ProcAttr{Files: []uintptr{writer.Fd(), writer.Fd(), writer.Fd()}, Sys: &syscall.SysProcAttr{}})
	writer.Close()
	if err != nil {
		return err
	}
	said, _ := io.ReadAll(output)
	process, _ := os.FindProcess(pid)
	state, err := process.Wait()
	if err == nil && !state.Success() {
		err = fmt.Errorf("%s: %.200q", state, said)
	}
	return err
}

func setDirMode(dir string, group uint32, mode os.FileMode) error {
	return errors.Join(os.Chown(dir, -1, int(group)), os.Chmod(dir, mode))
}

// Jailed reports whether the VMM is, or will be, in a jail.
func (v *VMM) Jailed() bool { return v.User.UID != 0 }

// Socket returns the host's path of a socket in the VMM's working directory.
func (v *VMM) Socket(name string) string {
	if v.Jailed() && !v.InheritsSockets {
		return filepath.Join(v.Dir, jailDir, name)
	}
	return v.Path(name)
}

// Listen makes a Socket for the VMM to inherit.
func (v *VMM) Listen(name string) (*os.File, error) {
	v.InheritsSockets = true
	return fsutil.ListenUnix(v.Socket(name))
}

func (v *VMM) startJailed(command Command, process syscall.ProcAttr) (pid int, err error) {
	if v.jails.template == nil {
		return 0, errors.New("no jail can be made any more")
	}
	cell := jail.Cell{
		User: v.User, Files: v.jailFiles(command.Files), Tap: command.Tap, InheritedTap: v.inheritedTap(command),
		InputForWriting: command.OpensMemoryToWrite, Trap: v.trap,
	}
	if command.MakesSockets {
		cell.Dir = v.Path(jailDir)
		if err := errors.Join(os.MkdirAll(cell.Dir, 0o700), setDirMode(cell.Dir, v.User.UID, openedMode)); err != nil {
			return 0, err
		}
	}
	if cell.Network, err = v.openLinkNamespace(); err != nil {
		return 0, err
	}
	defer cell.Network.Close()
	return v.jails.template.Start(cell, command.Args[1:], process)
}

func (v *VMM) jailFiles(names []string) (files []jail.File) {
	for _, name := range names {
		file := jail.File{Source: v.Source(name), Target: path.Join(jail.WorkDir, name), Access: jail.Shared}
		// A socket in place of the memory is the instance's fault handler.
		if info, err := os.Stat(file.Source); name == DiskFile || (err == nil && info.Mode().Type() == os.ModeSocket) {
			file.Access = jail.Own
		}
		files = append(files, file)
	}
	return files
}

// inJail gives use the mount namespace of a VMM that runs.
func (v *VMM) inJail(use func(namespace *os.File) error) error {
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", v.Pid()))
	if err != nil {
		return errGone
	}
	defer namespace.Close()
	if !v.Process.isCurrent() {
		return errGone
	}
	return use(namespace)
}

// Admit puts files of the VMM's directory in its jail, if it has one. It is for a VMM that has no guest yet.
func (v *VMM) Admit(names []string) error {
	if !v.Jailed() {
		return nil
	}
	return v.inJail(func(namespace *os.File) error { return jail.Add(namespace, v.User, v.jailFiles(names)) })
}

// Settle ends MakesSockets. Root connects to the sockets, so a VMM must not be able to put a link in their place.
func (v *VMM) Settle() error {
	if !v.Jailed() {
		return nil
	}
	if err := os.Chmod(v.Path(jailDir), closedMode); err != nil {
		return err
	}
	for _, name := range []string{ControlSocket, ChannelSocket} {
		if info, err := os.Lstat(v.Socket(name)); err != nil || info.Mode().Type() != os.ModeSocket {
			return fmt.Errorf("the VMM's %s is not a socket", name)
		}
	}
	return nil
}

// Lend lets the VMM write a capture's StateFile or MemoryFile at the given paths,
// until the capture is finished. It returns the paths by which the VMM knows them.
func (v *VMM) Lend(paths map[string]string) (map[string]string, error) {
	if !v.Jailed() {
		return paths, nil
	}
	inside := map[string]string{}
	var files []jail.File
	for name, source := range paths {
		// Made without a descriptor, and anew: the VMM may still hold the file of a capture that failed.
		if err := errors.Join(os.RemoveAll(source), unix.Mknod(source, unix.S_IFREG|0o600, 0)); err != nil {
			return nil, fmt.Errorf("creating %s: %w", source, err)
		}
		inside[name] = path.Join(captureDir, name)
		files = append(files, jail.File{Source: source, Target: inside[name], Access: jail.Own})
	}
	return inside, v.inJail(func(namespace *os.File) error { return jail.Add(namespace, v.User, files) })
}

// reclaim undoes Lend. Other VMMs will share these files, so it fails if this one could still write them.
func (v *VMM) reclaim(request *hypervisor.CaptureRequest) error {
	if !v.Jailed() {
		return nil
	}
	err := v.inJail(func(namespace *os.File) error { return jail.Withdraw(namespace, stateSlot, memorySlot) })
	if err != nil && (!errors.Is(err, errGone) || v.process.alive()) {
		return err
	}
	for _, file := range []string{request.GetState(), request.GetMemory()} {
		if err := errors.Join(os.Chmod(file, 0o600), os.Chown(file, -1, os.Getegid())); err != nil && !errors.Is(err, os.ErrNotExist) {
			return err
		}
	}
	return nil
}
