package firecracker

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const instructionSize = 8

// filterStart is the instruction that each filter begins with. It loads the architecture.
var filterStart = []byte{unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, 0, 0, 0, 4, 0, 0, 0}

// filterWarning is empty if this build has a seccomp filter. No flag tells, and neither does the
// kernel, since the other builds install one that allows every call. So it reads the program.
func (d *driver) filterWarning() string {
	switch program, err := os.ReadFile(d.program); {
	case err != nil:
		return fmt.Sprintf("cannot tell whether %s has a seccomp filter: %v", d.program, err)
	case !holdsTrappingFilter(program):
		return d.program + " has no seccomp filter of its own, as GNU and debug builds have none: use the official static build, which `forkd setup` fetches"
	}
	return ""
}

func holdsTrappingFilter(program []byte) bool {
	for found := true; found; {
		if _, program, found = bytes.Cut(program, filterStart); found && traps(program) {
			return true
		}
	}
	return false
}

// traps reads what follows filterStart, for as long as that is a filter's instructions.
func traps(rest []byte) bool {
	for first := true; len(rest) >= instructionSize; rest, first = rest[instructionSize:], false {
		code, value := binary.LittleEndian.Uint16(rest), binary.LittleEndian.Uint32(rest[4:])
		switch {
		case first && value != unix.AUDIT_ARCH_X86_64, code == 0, code > 0xff:
			return false
		case code == unix.BPF_RET && value == unix.SECCOMP_RET_TRAP:
			return true
		}
	}
	return false
}
