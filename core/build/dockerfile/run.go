package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
)

// proxyArgs reach every RUN with no ARG, in either case.
var proxyArgs = []string{"http_proxy", "https_proxy", "ftp_proxy", "no_proxy", "all_proxy"}

func (s *stage) run(c *instructions.RunCommand) (*plan.Run, error) {
	run := &plan.Run{Env: s.variables, Dir: s.resolve("."), User: s.Config.User}
	line := c.ShellDependantCmdLine
	if len(c.Files) > 0 {
		script, isProgram := scriptOf(line)
		if line.CmdLine = []string{script}; isProgram {
			line.CmdLine = []string{path.Join("/dev/pipes", c.Files[0].Name)}
			source, err := inline(c.Files[0].Name, 0o755, script)
			if err != nil {
				return nil, err
			}
			run.Mounts = []plan.Mount{{Kind: plan.BindMount, Target: line.CmdLine[0], ReadOnly: true, Source: source}}
		}
	}
	if run.Args = s.withShell(line); len(run.Args) == 0 {
		return nil, errors.New("RUN has no command")
	}
	for _, name := range slices.Sorted(maps.Keys(s.file.Args)) {
		if slices.Contains(proxyArgs, strings.ToLower(name)) {
			run.Proxies = append(run.Proxies, name+"="+s.file.Args[name])
		}
	}
	for _, given := range instructions.GetMounts(c) {
		m, err := s.mount(given)
		if err != nil {
			return nil, err
		}
		run.Mounts = append(run.Mounts, m)
	}
	// One within another comes after it.
	slices.SortStableFunc(run.Mounts, func(a, b plan.Mount) int { return cmp.Compare(len(a.Target), len(b.Target)) })
	return run, nil
}

// scriptOf returns what a RUN with here-documents runs. One that is only a document is that, and with a #! line it is a program.
func scriptOf(line instructions.ShellDependantCmdLine) (script string, isProgram bool) {
	script = strings.Join(line.CmdLine, " ")
	if parser.MustParseHeredoc(script) == nil {
		for _, file := range line.Files {
			script += "\n" + file.Data + file.Name
		}
		return script, false
	}
	if script = line.Files[0].Data; line.Files[0].Chomp {
		script = parser.ChompHeredocContent(script)
	}
	return script, strings.HasPrefix(line.Files[0].Data, "#!")
}

func inline(name string, mode int64, content string) (plan.Source, error) {
	tree := filetree.New()
	err := tree.Add(name, mode, content)
	file, _ := tree.Find(name)
	return plan.Source{Files: []filetree.File{file}}, err
}

func (s *stage) mount(given *instructions.Mount) (m plan.Mount, err error) {
	number := func(given *uint64, otherwise uint64) uint32 { return uint32(*cmp.Or(given, &otherwise)) }
	m = plan.Mount{Kind: string(given.Type), Target: s.resolve(given.Target), ReadOnly: given.ReadOnly, UID: number(given.UID, 0), GID: number(given.GID, 0)}
	switch given.Type {
	case instructions.MountTypeBind:
		m.Source, err = s.sourceIn(given.From, given.Source)
		if err == nil && filetree.IsGlob(given.Source) {
			err = errors.New("a bind mount's source takes no wildcard")
		}
	case instructions.MountTypeCache:
		if m.ID, m.Mode = cmp.Or(given.CacheID, m.Target), number(given.Mode, 0o755); given.From != "" {
			err = errors.New("a cache mount with from is not supported")
		}
	case instructions.MountTypeTmpfs:
	case instructions.MountTypeSecret:
		m.ID, m.Mode, m.Required, m.ReadOnly = cmp.Or(given.Source, given.CacheID, path.Base(given.Target)), number(given.Mode, 0o400), given.Required, true
		if given.Env != nil {
			m.Variable = cmp.Or(*given.Env, m.ID)
		}
		if given.Target == "" && given.Env != nil {
			m.Target = ""
		} else if given.Target == "" {
			m.Target = path.Join("/run/secrets", path.Base(m.ID))
		}
		return m, nil
	default:
		return m, fmt.Errorf("a mount of the type %s is not supported. The types are bind, cache, secret and tmpfs", given.Type)
	}
	if err == nil && (given.Target == "" || m.Target == "/") {
		err = errors.New("a mount needs a target other than /")
	}
	return m, err
}
