package agent

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// terminalBacklog is more than the kernel holds between a terminal's two ends.
const terminalBacklog = 128 << 10

// openTerminal makes a new terminal the job's input and output, and returns the program's end.
func openTerminal(j *job, window *wire.Window) (*stdio, error) {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, fmt.Errorf("opening a terminal: %w", err)
	}
	screen := os.NewFile(uintptr(master), "terminal")
	// Input has a descriptor of its own, since it is closed before the last output is read.
	duplicate, err := unix.FcntlInt(uintptr(master), unix.F_DUPFD_CLOEXEC, 0)
	if err == nil {
		j.terminal = os.NewFile(uintptr(duplicate), "terminal")
		j.input.pipe, j.input.typed = j.terminal, true
		err = errors.Join(unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0), setWindow(master, window), expectUTF8(master))
	}
	if err != nil {
		return nil, errors.Join(err, screen.Close())
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC)
	if errno != 0 {
		return nil, errors.Join(errno, screen.Close())
	}
	programEnd := os.NewFile(peer, "terminal")
	output := pumpFrom(screen, wire.Stream_STREAM_STDOUT, func() *job { return j })
	output.backlog = terminalBacklog
	return &stdio{files: []*os.File{programEnd, programEnd, programEnd}, outputs: []*outputPipe{output}}, nil
}

func setWindow(terminal int, window *wire.Window) error {
	return unix.IoctlSetWinsize(terminal, unix.TIOCSWINSZ, &unix.Winsize{Col: uint16(window.GetCols()), Row: uint16(window.GetRows())})
}

// expectUTF8 makes backspace erase a whole character.
func expectUTF8(terminal int) error {
	modes, err := unix.IoctlGetTermios(terminal, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	return unix.IoctlSetTermios(terminal, unix.TCSETS, modes)
}

// onOpen does nothing once the file is closed.
func onOpen(file *os.File, use func(fd int)) {
	if raw, err := file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
