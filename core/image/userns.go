package image

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"os/user"
	"strconv"
	"strings"
	"syscall"
)

// awaitIDs reads a line that is empty once the shell's namespace has its ids.
const awaitIDs = `read -r problem; [ -z "$problem" ] || { echo "E: $problem" >&2; exit 1; }` + "\n"

// asRoot runs a script in a mount namespace of its own. A plain user is root there, and has their subordinate ids.
func asRoot(script string, args ...string) *exec.Cmd {
	attr := &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	if os.Geteuid() != 0 {
		script, attr = awaitIDs+script, &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS}
	}
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "sh"}, args...)...)
	if cmd.Env, cmd.Dir, cmd.SysProcAttr = toolEnvironment(), "/", attr; os.Geteuid() != 0 {
		cmd.Stdin = idMapper{cmd}
	}
	return cmd
}

// idMapper is a command's input, since os/exec first reads that when the process has started.
type idMapper struct{ cmd *exec.Cmd }

func (m idMapper) Read(line []byte) (int, error) {
	for i, program := range []string{"newuidmap", "newgidmap"} {
		own := []int{os.Geteuid(), os.Getegid()}[i]
		first, count := subordinateIDs(subIDFiles[i], os.Geteuid())
		if said, err := exec.Command(program, fmt.Sprint(m.cmd.Process.Pid), "0", fmt.Sprint(own), "1", "1", first, count).CombinedOutput(); err != nil {
			return copy(line, fmt.Sprintf("%s: %v: %s\n", program, err, bytes.TrimSpace(said))), io.EOF
		}
	}
	return copy(line, "\n"), io.EOF
}

func userName(uid int) string {
	if account, err := user.LookupId(strconv.Itoa(uid)); err == nil {
		return account.Username
	}
	return strconv.Itoa(uid)
}

// subordinateIDs returns a user's first range in /etc/subuid or /etc/subgid, or empty strings.
func subordinateIDs(file string, uid int) (first, count string) {
	table, _ := os.ReadFile(file)
	name := userName(uid)
	for line := range strings.Lines(string(table)) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) == 3 && (fields[0] == name || fields[0] == strconv.Itoa(uid)) {
			return fields[1], fields[2]
		}
	}
	return "", ""
}
