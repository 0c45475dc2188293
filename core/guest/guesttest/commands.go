package guesttest

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// builtins take no options, and those that edit files ignore any that they are given.
var builtins = map[string]Command{
	":":        func(*Call) int { return 0 },
	"true":     func(*Call) int { return 0 },
	"false":    func(*Call) int { return 1 },
	"echo":     func(c *Call) int { return c.Println(strings.Join(c.Args, " ")) },
	"hostname": func(c *Call) int { return c.Println(c.Hostname()) },
	"pwd":      func(c *Call) int { return c.Println(c.job.Program.Dir) },
	"whoami":   func(c *Call) int { return c.Println(c.job.Program.User) },
	"sync":     func(c *Call) int { return c.status(c.guest.sync()) },
	"mkdir":    eachFile(func(c *Call, name string) error { return c.editor().mkdirAll(name) }),
	"touch":    eachFile(func(c *Call, name string) error { return c.writeFile(name, nil, true) }),
	"rm":       eachFile(func(c *Call, name string) error { return c.editor().remove(name) }),
	"mv":       func(c *Call) int { return c.status(c.editor().move(c.resolve(c.Arg(0)), c.resolve(c.Arg(1)))) },
	"printf":   printf,
	"env":      env,
	"cd":       cd,
	"ls":       ls,
	"cat":      cat,
	"test":     test,
	"sleep":    sleep,
	"exit":     exit,

	// The rest are the stand-in's own.
	"noise":       noise,
	"await":       await,
	"echo-server": listen,
	"http-server": listen,
	"outbox":      enqueue,
	"fork":        fork,
	"join":        join,
	"result":      result,
}

func (c *Call) status(err error) int {
	if err != nil {
		return c.Fail(err)
	}
	return 0
}

func eachFile(do func(c *Call, name string) error) Command {
	return func(c *Call) int {
		for _, name := range c.Args {
			if strings.HasPrefix(name, "-") {
				continue
			} else if err := do(c, c.resolve(name)); err != nil {
				return c.Fail(err)
			}
		}
		return 0
	}
}

// printf knows %s and \n.
func printf(c *Call) int {
	text := strings.ReplaceAll(c.Arg(0), `\n`, "\n")
	for i := 1; i < len(c.Args); i++ {
		text = strings.Replace(text, "%s", c.Args[i], 1)
	}
	fmt.Fprint(c, text)
	return 0
}

func env(c *Call) int {
	for _, name := range slices.Sorted(maps.Keys(c.job.Program.Env)) {
		c.Println(name + "=" + c.Getenv(name))
	}
	return 0
}

func cd(c *Call) int {
	if !c.guest.files[c.resolve(c.Arg(0))].isDir() {
		return c.Fail("no such directory")
	}
	c.job.Program.Dir = c.resolve(c.Arg(0))
	return 0
}

func ls(c *Call) int {
	names, err := c.guest.files.list(c.resolve(c.Arg(0)))
	for _, name := range names {
		c.Println(path.Base(name))
	}
	return c.status(err)
}

func cat(c *Call) int {
	if len(c.Args) > 0 {
		return eachFile(func(c *Call, name string) error {
			data, err := c.ReadFile(name)
			_, _ = c.Write(data)
			return err
		})(c)
	}
	if len(c.job.Input) > 0 {
		_, _ = c.Write(c.job.Input)
	}
	if c.job.Input = nil; !c.job.InputClosed {
		return Blocked
	}
	return 0
}

// test knows -e NAME, A = B and A != B.
func test(c *Call) int {
	if (c.Arg(0) == "-e" && c.guest.files[c.resolve(c.Arg(1))] != nil) ||
		(c.Arg(1) == "=" && c.Arg(0) == c.Arg(2)) || (c.Arg(1) == "!=" && c.Arg(0) != c.Arg(2)) {
		return 0
	}
	return 1
}

func seconds(text string) (time.Duration, error) { return time.ParseDuration(text + "s") }

func sleep(c *Call) int {
	duration, err := seconds(c.Arg(0))
	if c.Arg(0) == "infinity" || (err == nil && !c.Slept(duration)) {
		return Blocked
	}
	return c.status(err)
}

func exit(c *Call) int {
	status, _ := strconv.Atoi(c.Arg(0))
	c.guest.finish(c.job, &wire.Exit{Code: int32(status)})
	return status
}

// noise N prints N random letters.
func noise(c *Call) int {
	size, err := strconv.Atoi(c.Arg(0))
	data := make([]byte, size)
	for i := range data {
		data[i] = 'a' + byte(rand.N(26))
	}
	_, _ = c.Write(data)
	return c.status(err)
}

// await NAME ends once that file exists.
func await(c *Call) int {
	if c.guest.files[c.resolve(c.Arg(0))] == nil {
		return Blocked
	}
	return 0
}
