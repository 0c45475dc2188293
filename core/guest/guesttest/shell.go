package guesttest

import (
	"cmp"
	"fmt"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// program is how far a script or a piece of code has come.
type program struct {
	// Rest begins with the statement that is under way.
	Rest string
	// Resumed says that this statement has blocked before.
	Resumed bool
	// Operator came before it: "&&", "||" or another that has no condition.
	Operator string
	Status   int
	// WakeAt is the uptime at which its sleep ends.
	WakeAt time.Duration
	// Ask is what it waits for from the host.
	Ask uint64
	// Port is where it listens, and Server the command that does.
	Port   int
	Server string

	Env       map[string]string
	Dir, User string
}

// launch turns a command into a script.
func (g *Guest) launch(j *job, command *wire.Command) {
	who, known := g.files.account(command.GetUser())
	p, args := &j.Program, command.GetArgs()
	p.User, p.Dir = who.name, who.resolve("", cmp.Or(command.GetDir(), "~"))
	p.Env = map[string]string{"HOME": who.home, "USER": who.name}
	for _, pair := range j.Start.GetEnv() {
		name, value, _ := strings.Cut(pair, "=")
		p.Env[name] = value
	}
	script := slices.IndexFunc(args, func(arg string) bool { return arg == "-c" || arg == "-lc" }) + 1
	switch name := path.Base(args[0]); {
	case !known:
		g.finish(j, &wire.Exit{Code: 1, Failure: fmt.Sprintf("the guest has no user %q", command.GetUser())})
	case !g.files[p.Dir].isDir():
		g.finish(j, &wire.Exit{Code: 1, Failure: fmt.Sprintf("the working directory %s does not exist", p.Dir)})
	case command.GetSession() != "": // which keeps nothing here
		p.Rest = args[0]
	case (name == "sh" || name == "bash") && script > 0 && script < len(args):
		// The host wraps a script in one that looks for bash.
		if p.Rest = args[script]; strings.Contains(p.Rest, "command -v bash") {
			p.Rest = strings.Join(args[script+2:], "")
		}
	case g.command(name) == nil:
		g.finish(j, &wire.Exit{Code: 1, Failure: args[0] + ": command not found in PATH", Errno: int32(syscall.ENOENT)})
	default:
		for _, arg := range args {
			p.Rest += "'" + strings.ReplaceAll(arg, "'", `'"'"'`) + "' "
		}
	}
	if j.Exit == nil {
		g.kernel.LastPid++
		j.Pid = g.kernel.LastPid
	}
}

// statement is a simple command. The shell knows quotes, $NAME, $?, >, >>, >&2, and ;, && and || between commands.
type statement struct {
	args []string
	// redirect is ">", ">>", ">&2" or "".
	redirect, target string
	operator, rest   string
}

var (
	wordPart = regexp.MustCompile(`'[^']*'|"[^"]*"|[^\s'";&|<>()` + "`]+")
	token    = regexp.MustCompile(`^[ \t]*(?:(;|\n|&&|\|\||$)|(>&2|>>|>)|((?:` + wordPart.String() + `)+))`)
)

func (p *program) parse() (s statement, ok bool) {
	for s.rest = p.Rest; ; {
		found := token.FindStringSubmatch(s.rest)
		if found == nil {
			return s, false
		}
		s.rest = s.rest[len(found[0]):]
		switch operator, redirect, word := found[1], found[2], found[3]; {
		case redirect != "":
			s.redirect = redirect
		case word == "":
			s.operator = operator
			return s, true
		case s.target == "" && (s.redirect == ">" || s.redirect == ">>"):
			s.target = p.expand(word)
		default:
			s.args = append(s.args, p.expand(word))
		}
	}
}

func (p *program) expand(word string) string {
	return wordPart.ReplaceAllStringFunc(word, func(part string) string {
		if part[0] == '\'' {
			return part[1 : len(part)-1]
		}
		return os.Expand(strings.Trim(part, `"`), func(name string) string {
			if name == "?" {
				return strconv.Itoa(p.Status)
			}
			return p.Env[name]
		})
	})
}

func (g *Guest) stepShell(j *job) {
	p := &j.Program
	for p.Rest != "" && j.Exit == nil {
		s, ok := p.parse()
		if !ok {
			j.print(wire.Stream_STREAM_STDERR, fmt.Appendf(nil, "the stand-in shell cannot parse %q\n", s.rest))
			p.Status = 2
			break
		}
		if skip := (p.Operator == "&&" && p.Status != 0) || (p.Operator == "||" && p.Status == 0); !skip && len(s.args) > 0 {
			status := g.execute(j, s)
			if p.Resumed = status == Blocked; p.Resumed {
				return
			}
			p.Status, p.WakeAt = status, 0
		}
		p.Rest, p.Operator = s.rest, s.operator
	}
	g.finish(j, &wire.Exit{Code: int32(p.Status)})
}

func (g *Guest) execute(j *job, s statement) int {
	call := &Call{Args: s.args[1:], guest: g, job: j, name: s.args[0], statement: s}
	command := g.command(path.Base(call.name))
	if command == nil {
		call.Fail("command not found")
		return 127
	}
	if s.target != "" && !j.Program.Resumed {
		if err := call.writeFile(s.target, nil, s.redirect == ">>"); err != nil {
			return call.Fail(err)
		}
	}
	return command(call)
}

func (g *Guest) command(name string) Command {
	if command := g.world.Commands[name]; command != nil {
		return command
	}
	return builtins[name]
}

// Blocked is what a command returns in place of an exit status, to be called again when the guest has changed.
const Blocked = -1 << 16

// Command is a program. It runs under the guest's lock, so it must not wait.
type Command func(*Call) (status int)

// Call is one run of a command, and a writer of its standard output.
type Call struct {
	// Args follow the command's name.
	Args []string

	guest     *Guest
	job       *job
	name      string
	statement statement
}

func (c *Call) Write(data []byte) (int, error) {
	switch {
	case c.statement.target != "":
		return len(data), c.writeFile(c.statement.target, data, true)
	case c.statement.redirect == ">&2":
		c.job.print(wire.Stream_STREAM_STDERR, data)
		return len(data), nil
	}
	return c.job.Write(data)
}

// Println prints a line and returns 0.
func (c *Call) Println(values ...any) int {
	fmt.Fprintln(c, values...)
	return 0
}

// Fail prints a line on standard error and returns 1.
func (c *Call) Fail(reason any) int {
	c.job.print(wire.Stream_STREAM_STDERR, fmt.Appendf(nil, "%s: %v\n", c.name, reason))
	return 1
}

// Arg returns "" for an argument that is missing.
func (c *Call) Arg(index int) string {
	if index < len(c.Args) {
		return c.Args[index]
	}
	return ""
}

// Getenv reads the job's environment.
func (c *Call) Getenv(name string) string { return c.job.Program.Env[name] }

// Hostname returns the guest's.
func (c *Call) Hostname() string { return c.guest.kernel.Hostname }

// Slept reports whether the guest has run for that long since the command first asked. Until then, return Blocked.
func (c *Call) Slept(duration time.Duration) bool { return c.guest.slept(c.job, duration) }

func (g *Guest) slept(j *job, duration time.Duration) bool {
	if !j.Program.Resumed {
		j.Program.WakeAt = g.kernel.Uptime + duration
	}
	return g.kernel.Uptime >= j.Program.WakeAt
}

// ReadFile reads one of the guest's files.
func (c *Call) ReadFile(name string) ([]byte, error) { return c.guest.files.read(c.resolve(name)) }

// WriteFile makes or replaces a file in a directory that exists.
func (c *Call) WriteFile(name string, data []byte) error { return c.writeFile(name, data, false) }

func (c *Call) writeFile(name string, data []byte, appending bool) error {
	if name = c.resolve(name); name == "/dev/null" {
		return nil
	} else if old := c.guest.files[name]; old != nil && appending {
		data = slices.Concat(old.Data, data)
	}
	return c.editor().write(name, data)
}

func (c *Call) editor() editor {
	who, _ := c.guest.files.account(c.job.Program.User)
	return editor{c.guest, who}
}

func (c *Call) resolve(name string) string { return c.editor().resolve(c.job.Program.Dir, name) }
