// Package dockerfile plans the build of a Dockerfile, which BuildKit's own parser reads and expands. It runs on every system.
package dockerfile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// maxVariables bounds a stage's variables together, since each ENV can double them.
	maxVariables = 1 << 20
)

var platformArgs = []string{
	"BUILDPLATFORM=linux/amd64", "BUILDOS=linux", "BUILDARCH=amd64", "BUILDVARIANT=",
	"TARGETPLATFORM=linux/amd64", "TARGETOS=linux", "TARGETARCH=amd64", "TARGETVARIANT=",
}

// Build is a Dockerfile, and what `docker build` would be given with it.
type Build struct {
	// Name is the file's, for errors.
	Name, Text string
	// Context is the id of an upload, or empty for no files.
	Context string
	Args    map[string]string
	Target  string
}

// Uploads returns the context.
func (b Build) Uploads() []string { return strings.Fields(b.Context) }

// Plan refuses what forkd cannot build, with its line.
func (b Build) Plan(in plan.Inputs) (_ *plan.Plan, err error) {
	context := filetree.New()
	if b.Context != "" {
		if context, err = in.Upload(b.Context); err != nil {
			return nil, err
		}
	}
	target, err := b.Stage(in, context)
	return &plan.Plan{Target: target}, err
}

// Stage plans the target with a context that is at hand. Stages that it does not need are only parsed.
func (b Build) Stage(in plan.Inputs, context *filetree.Tree) (*plan.Stage, error) {
	b.Name = cmp.Or(b.Name, "Dockerfile")
	f := &file{Build: b, in: in, context: context, planned: map[int]*stage{}, images: map[string]*plan.Stage{}}
	if err := f.parse(); err != nil {
		return nil, err
	}
	target := len(f.stages) - 1
	if b.Target != "" {
		var found bool
		if target, found = instructions.HasStage(f.stages, b.Target); !found {
			return nil, errdefs.Invalid.Errorf("%s has no stage %.80q to be the target", b.Name, b.Target)
		}
	}
	planned, err := f.stage(target)
	if err != nil {
		return nil, err
	}
	return planned.Stage, nil
}

// file is a Dockerfile that is being planned.
type file struct {
	Build
	in      plan.Inputs
	context *filetree.Tree

	stages []instructions.Stage
	lexer  *shell.Lex
	// globalArgs are those before the first FROM, as NAME=value.
	globalArgs []string
	// planned has nil for a stage that is under way.
	planned map[int]*stage
	images  map[string]*plan.Stage
}

// locatedError is one that has its file and line already.
type locatedError struct{ error }

func (e locatedError) Unwrap() error { return e.error }

func (f *file) where(at []parser.Range) string {
	if len(at) == 0 || at[0].Start.Line == 0 {
		return f.Name
	}
	return fmt.Sprintf("%s, line %d", f.Name, at[0].Start.Line)
}

// locate keeps the class of an error that has one, such as a registry's.
func (f *file) locate(at []parser.Range, err error) error {
	switch {
	case err == nil || errors.As(err, new(locatedError)):
		return err
	case !errors.As(err, new(errdefs.Class)):
		err = errdefs.Invalid.Errorf("%.2000s", err.Error())
	}
	return locatedError{fmt.Errorf("%s: %w", f.where(at), err)}
}

func (f *file) parse() error {
	text, err := document.Text([]byte(f.Text))
	if err != nil {
		return f.locate(nil, err)
	}
	if syntax, _, at, found := parser.DetectSyntax(text); found && !strings.Contains(syntax, "docker/dockerfile") {
		return f.locate(at, fmt.Errorf("the syntax %.100q is not supported: forkd reads docker/dockerfile alone", syntax))
	}
	parsed, err := parser.Parse(strings.NewReader(string(text)))
	if err != nil {
		return f.locateParsing(err)
	}
	for _, node := range parsed.AST.Children {
		if err := checkSupported(node); err != nil {
			return f.locate(node.Location(), err)
		}
	}
	var args []instructions.ArgCommand
	if f.stages, args, err = instructions.Parse(parsed.AST, nil); err != nil {
		return f.locateParsing(err)
	} else if len(f.stages) == 0 {
		return f.locate(nil, errors.New("it has no FROM"))
	}
	f.lexer = shell.NewLex(parsed.EscapeToken)
	f.globalArgs = append(slices.Clone(platformArgs), "TARGETSTAGE="+cmp.Or(f.Target, f.stages[len(f.stages)-1].Name, "default"))
	for _, command := range args {
		if f.globalArgs, err = f.declare(f.globalArgs, &command); err != nil {
			return f.locate(command.Location(), err)
		}
	}
	return nil
}

func (f *file) locateParsing(err error) error {
	located, ok := errors.AsType[*parser.LocationError](err)
	if !ok || len(located.Locations) == 0 {
		return f.locate(nil, err)
	}
	message := err.Error()
	if strings.HasPrefix(message, "dockerfile parse error on line") {
		_, message, _ = strings.Cut(message, ": ")
	}
	return f.locate(located.Locations[0], errors.New(message))
}

// declare returns the variables after an ARG.
func (f *file) declare(variables []string, command *instructions.ArgCommand) (_ []string, err error) {
	for _, arg := range command.Args {
		value, isSet := f.Args[arg.Key]
		if !isSet && arg.Value != nil {
			if value, err = f.expand(*arg.Value, variables); err != nil {
				return nil, err
			}
		} else if !isSet {
			value, isSet = shell.EnvsFromSlice(f.globalArgs).Get(arg.Key)
		}
		if isSet || arg.Value != nil {
			variables = plan.SetEnv(variables, arg.Key, value)
		}
	}
	return variables, nil
}

func (f *file) expand(word string, variables []string) (string, error) {
	return expandWith(f.lexer, word, variables)
}

func expandWith(lexer *shell.Lex, word string, variables []string) (string, error) {
	total, longest := 0, 0
	for _, entry := range variables {
		total, longest = total+len(entry), max(longest, len(entry))
	}
	if total > maxVariables || longest*strings.Count(word, "$") > 16*maxVariables {
		return "", errdefs.TooLarge.Errorf("its variables are over the limit of 1 MiB")
	}
	expanded, _, err := lexer.ProcessWord(word, shell.EnvsFromSlice(variables))
	return expanded, err
}

// stage plans one of the file's, once.
func (f *file) stage(index int) (*stage, error) {
	parsed := f.stages[index]
	if planned, begun := f.planned[index]; planned != nil {
		return planned, nil
	} else if begun {
		return nil, f.locate(parsed.Location, errors.New("this stage depends on itself"))
	}
	f.planned[index] = nil
	s, err := f.begin(index)
	if err != nil {
		return nil, f.locate(parsed.Location, err)
	}
	for _, command := range parsed.Commands {
		if err := s.add(command); err != nil {
			return nil, f.locate(command.Location(), err)
		}
	}
	f.planned[index] = s
	return s, nil
}

// begin plans a FROM.
func (f *file) begin(index int) (*stage, error) {
	parsed := f.stages[index]
	base, baseErr := f.expand(parsed.BaseName, f.globalArgs)
	platform, err := f.expand(parsed.Platform, f.globalArgs)
	switch err = errors.Join(baseErr, err); {
	case err != nil:
		return nil, err
	case base == "":
		return nil, fmt.Errorf("FROM %.100s names no image: give its ARG a value", parsed.BaseName)
	case !slices.Contains([]string{"", "linux", "amd64", "linux/amd64", "linux/x86_64"}, strings.ToLower(platform)):
		return nil, fmt.Errorf("the platform %.60q is not supported: guests are linux/amd64", platform)
	}
	s := &stage{file: f}
	if earlier, found := instructions.HasStage(f.stages[:index], base); found {
		parent, err := f.stage(earlier)
		if err != nil {
			return nil, err
		}
		s.Stage, s.variables = &plan.Stage{Parent: parent.Stage, Config: parent.Config}, parent.variables
	} else if s.Stage, err = f.in.From(base); err != nil {
		return nil, err
	} else if len(s.Config.OnBuild) > 0 {
		return nil, fmt.Errorf("the image %.200s has ONBUILD instructions, which are not supported", base)
	} else {
		if _, isSet := shell.EnvsFromSlice(s.Config.Env).Get("PATH"); !isSet {
			s.Config.Env = plan.SetEnv(s.Config.Env, "PATH", defaultPath)
		}
		s.variables = s.Config.Env
	}
	if len(f.stages) > 1 {
		s.Name = cmp.Or(parsed.Name, fmt.Sprint("stage-", index))
	}
	s.Config.Labels, s.Config.ExposedPorts, s.Config.Volumes = maps.Clone(s.Config.Labels), maps.Clone(s.Config.ExposedPorts), maps.Clone(s.Config.Volumes)
	return s, nil
}

// source returns the stage or the image that a --from names.
func (f *file) source(name string) (_ *plan.Stage, err error) {
	index, isStage := instructions.HasStage(f.stages, name)
	if number, err := strconv.Atoi(name); err == nil {
		if index, isStage = number, true; number < 0 || number >= len(f.stages) {
			return nil, fmt.Errorf("--from=%d names no stage: they are 0 to %d", number, len(f.stages)-1)
		}
	}
	switch {
	case isStage:
		planned, err := f.stage(index)
		if err != nil {
			return nil, err
		}
		return planned.Stage, nil
	case strings.Contains(name, "$"):
		return nil, errors.New("--from takes no variable: give the image a stage of its own, as in `FROM ${IMAGE} AS source`")
	case f.images[name] == nil:
		if f.images[name], err = f.in.From(name); err != nil {
			return nil, err
		}
		f.images[name].Name = name
	}
	return f.images[name], nil
}
