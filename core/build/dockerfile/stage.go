package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/docker/go-connections/nat"
	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/forkd/forkd/core/build/plan"
)

// stage is one that is being planned.
type stage struct {
	*plan.Stage
	file *file
	// variables are those of ARG and ENV together, as NAME=value.
	variables []string
	hasCmd    bool
}

func (s *stage) expand(word string) (string, error) { return s.file.expand(word, s.variables) }

// expandHeredoc leaves quotes as they are.
func (s *stage) expandHeredoc(text string) (string, error) {
	lexer := shell.NewLex('\\')
	lexer.SkipProcessQuotes = true
	return expandWith(lexer, text, s.variables)
}

// resolve makes a path absolute, from the working directory.
func (s *stage) resolve(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.Config.WorkingDir, name)
}

func (s *stage) withShell(line instructions.ShellDependantCmdLine) []string {
	if !line.PrependShell {
		return line.CmdLine
	} else if len(s.Config.Shell) == 0 {
		return []string{"/bin/sh", "-c", strings.Join(line.CmdLine, " ")}
	}
	return append(slices.Clone(s.Config.Shell), strings.Join(line.CmdLine, " "))
}

func (s *stage) add(command instructions.Command) (err error) {
	if declaration, ok := command.(*instructions.ArgCommand); ok { // whose default is expanded only if it is used
		s.variables, err = s.file.declare(s.variables, declaration)
		return err
	}
	if words, ok := command.(instructions.SupportsSingleWordExpansion); ok {
		err = words.Expand(s.expand)
	}
	if heredocs, ok := command.(instructions.SupportsSingleWordExpansionRaw); ok && err == nil {
		err = heredocs.ExpandRaw(s.expandHeredoc)
	}
	if err != nil {
		return err
	}
	instruction := strings.ToUpper(command.Name())
	step := plan.Step{Title: instruction + fmt.Sprint(command)[len(instruction):], Where: s.file.where(command.Location())}
	switch c := command.(type) {
	case *instructions.RunCommand:
		step.Run, err = s.run(c)
	case *instructions.CopyCommand:
		step.Copy, err = s.copy(c)
	case *instructions.AddCommand:
		step.Copy, err = s.copyOrDownload(c)
	case *instructions.WorkdirCommand:
		if s.Config.WorkingDir = s.resolve(c.Path); s.Config.WorkingDir == "/" {
			return nil
		}
		step.Mkdir = &plan.Mkdir{Path: s.Config.WorkingDir, Owner: s.Config.User}
	default:
		return s.configure(command)
	}
	s.Steps = append(s.Steps, step)
	return err
}

// configure takes the instructions that change no file.
func (s *stage) configure(command instructions.Command) error {
	config := &s.Config
	switch c := command.(type) {
	case *instructions.EnvCommand:
		for _, pair := range c.Env {
			config.Env, s.variables = plan.SetEnv(config.Env, pair.Key, pair.Value), plan.SetEnv(s.variables, pair.Key, pair.Value)
		}
	case *instructions.UserCommand:
		config.User = c.User
	case *instructions.ShellCommand:
		config.Shell = c.Shell
	case *instructions.CmdCommand:
		config.Cmd, s.hasCmd = s.withShell(c.ShellDependantCmdLine), true
	case *instructions.EntrypointCommand:
		if config.Entrypoint = s.withShell(c.ShellDependantCmdLine); !s.hasCmd {
			config.Cmd = nil
		}
	case *instructions.HealthCheckCommand:
		config.Healthcheck = c.Health
	case *instructions.StopSignalCommand:
		config.StopSignal = c.Signal
	case *instructions.LabelCommand:
		for _, pair := range c.Labels {
			put(&config.Labels, pair.Key, pair.Value)
		}
	case *instructions.VolumeCommand:
		for _, volume := range c.Volumes {
			put(&config.Volumes, volume, struct{}{})
		}
	case *instructions.ExposeCommand:
		return s.expose(c.Ports)
	case *instructions.MaintainerCommand:
	default:
		return fmt.Errorf("%s is not supported", strings.ToUpper(command.Name()))
	}
	return nil
}

func put[Value any](into *map[string]Value, key string, value Value) {
	if *into == nil {
		*into = map[string]Value{}
	}
	(*into)[key] = value
}

func (s *stage) expose(words []string) error {
	for _, word := range words {
		expanded, err := s.expand(word)
		ports, _, parseErr := nat.ParsePortSpecs(strings.Fields(expanded))
		if err := cmp.Or(err, parseErr); err != nil {
			return errors.New("EXPOSE: " + err.Error())
		}
		for port := range ports {
			put(&s.Config.ExposedPorts, string(port), struct{}{})
		}
	}
	return nil
}
