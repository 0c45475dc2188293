package agent

import (
	"bufio"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// The shell is interactive, since only such a one outlives Ctrl-C and a mistake. It has no terminal.
// Its input and output are the agent's alone: each command is a file that it reads, with streams of its own.
var shellArgs = []string{"/bin/sh", "-c", `command -v bash >/dev/null && exec bash --norc --noediting +H +m +o history -i; exec sh +m -i`}

// shellSetUp has the shell interrupt itself, which drops the rest of the command. It does so at abortSignal, since
// a shell carries on after a program that has survived Ctrl-C, and where `set -e` would end the shell.
const shellSetUp = `trap '\kill -INT $$' 64
if [ -n "${BASH_VERSION-}" ]; then set -E; trap 'case $-:$BASHPID in *e*:$$) forkd_status=$?; \kill -INT $$; esac 2>/dev/null' ERR; fi
`

const (
	abortSignal = unix.Signal(64)
	// shellPatience is how long a shell has to come back once its command's programs are being killed.
	shellPatience = 10 * time.Second
	nudgeInterval = 250 * time.Millisecond
	shellEnded    = "the session's shell has ended; the next command starts a fresh one"
)

var variableName = regexp.MustCompile(`^[A-Za-z_]\w*$`)

// shell is one run of a session's shell. Between commands it is alone in its cgroup, so a timeout kills only what one command started.
type shell struct {
	*process
	launcher  *launcher
	container *container
	account   account
	input     *os.File
	// reports has the lines that it prints between commands.
	reports chan string
	// env and status are those of the last command.
	env    []string
	status int32
	// exitCode is set before ended is closed.
	ended    chan struct{}
	exitCode int32
}

func startShell(l *launcher, p program) (*shell, error) {
	sh := &shell{launcher: l, container: p.container, account: p.account, env: p.env, reports: make(chan string, 64), ended: make(chan struct{})}
	inputEnd, input, inputErr := os.Pipe()
	output, outputEnd, outputErr := os.Pipe()
	prompts, promptsErr := os.OpenFile(os.DevNull, os.O_WRONLY, 0)
	sh.input, p.args, p.files = input, shellArgs, []*os.File{inputEnd, outputEnd, prompts}
	defer (&stdio{files: p.files}).closeProgramEnds()
	err := errors.Join(inputErr, outputErr, promptsErr)
	if err == nil {
		sh.process, err = l.launch(p)
	}
	if err != nil {
		input.Close()
		output.Close()
		return nil, err
	}
	sh.send(shellSetUp)
	go sh.receive(output)
	go func() {
		sh.exitCode = sh.wait()
		input.Close()
		output.Close()
		close(sh.ended)
	}()
	return sh, nil
}

// send never waits: a shell whose input is full is stuck, and its command's timeout deals with that.
func (sh *shell) send(lines string) {
	onOpen(sh.input, func(fd int) { _, _ = unix.Write(fd, []byte(lines)) })
}

func (sh *shell) hasReadAll() bool {
	var waiting uint32
	onOpen(sh.input, func(fd int) { waiting, _ = unix.IoctlGetUint32(fd, unix.TIOCINQ) })
	return waiting == 0
}

// receive drops what traps and PROMPT_COMMAND print.
func (sh *shell) receive(output *os.File) {
	for lines := bufio.NewReader(output); ; {
		line, _, err := lines.ReadLine()
		if err != nil {
			return
		} else if report, ours := strings.CutPrefix(string(line), "forkd "); ours {
			select {
			case sh.reports <- report:
			default:
			}
		}
	}
}

func (sh *shell) run(j *job, command string, env []string) (*wire.Exit, error) {
	id := fmt.Sprintf("%x", rand.Uint32())
	files, err := openCommandFiles(sh.container, sh.account, id, exports(sh.env, env)+sh.withLastStatus(command), j)
	if err != nil {
		return nil, fmt.Errorf("passing the command to the shell: %w", err)
	}
	group, kills := sh.group, sh.group.oomKills()
	sh.launcher.commands.Store(group, j)
	// It has no quotes, so that an interrupt in the middle of it cannot leave one open.
	report := fmt.Sprintf(`\command printf \\nforkd\ %s\ %%s\\n ${forkd_status-$?}; \unset forkd_status`+"\n", id)
	sh.send(files.line() + report)
	exit := sh.await(j, id, report)
	if sh.env, sh.status = env, exit.Code; exit.TimedOut {
		sh.status = 128 + int32(unix.SIGINT)
	}
	j.markEnding()
	files.finish()
	exit.OomKilled = group.oomKills() > kills
	sh.launcher.commands.Delete(group)
	return exit, sh.leaveOthers(exit.TimedOut)
}

// withLastStatus gives a command the $? that the one before it left.
func (sh *shell) withLastStatus(command string) string {
	if sh.status == 0 || !strings.Contains(command, "$?") {
		return command
	}
	return fmt.Sprintf(`{ (\exit %d) && :; } 2>/dev/null; %s`, sh.status, command)
}

// exports applies what the host has changed, and keeps what commands have set.
func exports(before, now []string) string {
	var lines strings.Builder
	for _, entry := range before {
		name, _, _ := strings.Cut(entry, "=")
		if _, kept := lookupEnv(now, name); !kept && variableName.MatchString(name) {
			fmt.Fprintf(&lines, "\\unset %s\n", name)
		}
	}
	for _, entry := range now {
		if name, value, _ := strings.Cut(entry, "="); !slices.Contains(before, entry) && variableName.MatchString(name) {
			fmt.Fprintf(&lines, "\\export %s='%s'\n", name, strings.ReplaceAll(value, "'", `'\''`))
		}
	}
	return lines.String()
}

// await waits for the command's end. Once the job is stopped it interrupts, then kills the command's programs, and at last the shell.
func (sh *shell) await(j *job, id, report string) *wire.Exit {
	var stoppedAt time.Time
	nudges := time.Tick(nudgeInterval)
	for stopped := j.stopped; ; {
		select {
		case line := <-sh.reports:
			if status, ours := strings.CutPrefix(line, id+" "); ours {
				code, _ := strconv.Atoi(status)
				return &wire.Exit{Code: int32(code), TimedOut: stopped == nil}
			}
		case <-sh.ended:
			return &wire.Exit{Code: sh.exitCode, TimedOut: stopped == nil, Failure: shellEnded}
		case <-stopped:
			stopped, stoppedAt = nil, time.Now()
			_ = unix.Kill(sh.pid, abortSignal)
			sh.signalOthers(unix.SIGINT)
		case <-nudges:
			if since := time.Since(stoppedAt); stopped == nil && since > interruptGrace+shellPatience {
				sh.group.kill()
			} else if stopped == nil && since > interruptGrace {
				sh.signalOthers(unix.SIGKILL)
			}
			if sh.hasReadAll() {
				sh.send(report) // after a mistake or an interrupt, a shell may drop what it has read ahead
			}
		}
	}
}

func (sh *shell) others() []int {
	return slices.DeleteFunc(sh.group.pids(), func(pid int) bool { return pid == sh.pid })
}

func (sh *shell) signalOthers(signal unix.Signal) {
	for _, pid := range sh.others() {
		_ = unix.Kill(pid, signal)
	}
}

// leaveOthers moves the shell to a new cgroup, if its command has left anything running.
func (sh *shell) leaveOthers(kill bool) error {
	if len(sh.others()) == 0 {
		return nil
	}
	old := sh.group
	group, fd, err := sh.launcher.newGroup(sh.container)
	if err != nil {
		return err
	}
	unix.Close(fd)
	if err := writeSetting(string(group), "cgroup.procs", sh.pid); err != nil && !errors.Is(err, unix.ESRCH) {
		group.remove()
		return err
	}
	if sh.group = group; kill {
		old.kill()
	}
	sh.launcher.retire(old)
	return nil
}

func (sh *shell) retireIfEnded() bool {
	ended := isClosed(sh.ended)
	if ended {
		sh.launcher.retire(sh.group)
	}
	return ended
}
