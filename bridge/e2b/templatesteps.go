package e2b

import (
	"cmp"
	_ "embed"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/bmatcuk/doublestar/v4"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// defaultImage is the one that E2B's SDKs build on unless told otherwise. The shipped template base stands for it.
	defaultImage = "e2bdev/base"
	baseStep     = "base"
	// addUser takes a name. BusyBox has no useradd.
	addUser = `id -u "$1" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash "$1" || adduser -D "$1"`
)

//go:embed provision.sh
var provisionScript string

type templateStep struct {
	Type        string   `json:"type"`
	Args        []string `json:"args"`
	FilesHash   string   `json:"filesHash"`
	Force       bool     `json:"force"`
	ForceUpload bool     `json:"forceUpload"`
}

// templateBuild is the frontend for a template of E2B's.
type templateBuild struct {
	Image, Template string
	Steps           []templateStep
	// Files has the id of the upload for each step's FilesHash.
	Files map[string]string
	// HasStart means that the base template's server gives way to another.
	HasStart bool
}

func (t templateBuild) Uploads() []string { return slices.Sorted(maps.Values(t.Files)) }

// Plan names each step by its number, by which the SDKs find the line that made it.
func (t templateBuild) Plan(in plan.Inputs) (*plan.Plan, error) {
	if t.Image == defaultImage {
		t.Template = "base"
	}
	reference := t.Image
	if t.Template != "" {
		reference = plan.SnapshotScheme + tagOf(t.Template)
	}
	stage, err := in.From(reference)
	if err != nil {
		return nil, &plan.StepError{Step: plan.Step{Where: baseStep}, Err: err}
	}
	if _, isSet := shell.EnvsFromSlice(stage.Config.Env).Get("PATH"); !isSet {
		stage.Config.Env = plan.SetEnv(stage.Config.Env, "PATH", wire.DefaultPath)
	}
	if stage.Config.User = cmp.Or(stage.Config.User, defaultUser); t.Template == "" {
		provision := &plan.Run{Args: []string{"/bin/sh", "-c", provisionScript}, Env: stage.Config.Env, Dir: "/"}
		stage.Steps, stage.Config.User, stage.Config.WorkingDir = []plan.Step{{Title: "add what E2B's sandboxes have", Where: baseStep, Run: provision}}, defaultUser, ""
	}
	for i, given := range t.Steps {
		step := plan.Step{Title: given.Type + " " + strings.Join(given.Args, " "), Where: strconv.Itoa(i + 1), Fresh: given.Force}
		if err := t.fill(&step, given, &stage.Config, in); err != nil {
			return nil, &plan.StepError{Step: step, Err: err}
		} else if step.Run != nil || step.Copy != nil || step.Mkdir != nil {
			stage.Steps = append(stage.Steps, step)
		}
	}
	return &plan.Plan{Target: stage, KeepsRecipe: t.Template != "" && !t.HasStart, StartsAtHome: true}, nil
}

func (t templateBuild) fill(step *plan.Step, given templateStep, config *plan.Config, in plan.Inputs) (err error) {
	args := append(slices.Clone(given.Args), "", "", "", "")
	if args[0] == "" {
		return errdefs.Invalid.Errorf("%.40s needs an argument", given.Type)
	}
	switch strings.ToUpper(given.Type) {
	case "RUN":
		step.Title = "RUN " + args[0]
		step.Run = &plan.Run{Args: guest.LoginShell(args[0]), Env: config.Env, Dir: config.WorkingDir, User: cmp.Or(args[1], config.User)}
	case "USER":
		config.User, step.Run = args[0], &plan.Run{Args: []string{"/bin/sh", "-c", addUser, "sh", args[0]}, Env: config.Env, Dir: "/"}
	case "WORKDIR":
		if !path.IsAbs(args[0]) {
			args[0] = path.Join("/", config.WorkingDir, args[0])
		}
		config.WorkingDir = path.Clean(args[0])
		step.Mkdir = &plan.Mkdir{Path: config.WorkingDir, Owner: config.User}
	case "ENV", "ARG":
		lexer := shell.NewLex('\\')
		lexer.SkipProcessQuotes, lexer.RawEscapes = true, true
		for i := 0; i < len(given.Args) && err == nil; i += 2 {
			var value string
			value, _, err = lexer.ProcessWord(args[i+1], shell.EnvsFromSlice(config.Env))
			config.Env, err = plan.SetEnv(config.Env, args[i], value), cmp.Or(err, guest.CheckEnv(map[string]string{args[i]: value}))
		}
	case "COPY", "ADD":
		step.Copy, err = t.copy(args, given.FilesHash, config, in)
	default:
		err = unsupported(fmt.Sprintf("the step %.40q", given.Type))
	}
	return err
}

// copy takes a source, a target, an owner and a mode. The SDK has sent what the source matches.
func (t templateBuild) copy(args []string, hash string, config *plan.Config, in plan.Inputs) (*plan.Copy, error) {
	if t.Files[hash] == "" {
		return nil, errdefs.NotFound.Errorf("the files of %.200q were not uploaded, or have expired", args[0])
	}
	files, err := in.Upload(t.Files[hash])
	if err != nil {
		return nil, err
	}
	// Of a glob, all below its last plain directory is copied.
	from := args[0]
	if strings.ContainsAny(from, "*?[{") {
		from, _ = doublestar.SplitPattern(from)
	}
	found, ok := files.FindLink(from)
	if !ok {
		return nil, errdefs.Invalid.Errorf("the upload does not have %.200q", from)
	}
	copied := &plan.Copy{Sources: []plan.Source{{Files: []filetree.File{found}}}, To: path.Clean("/" + args[1]), Owner: cmp.Or(args[2], config.User), Mode: args[3]}
	if !path.IsAbs(args[1]) {
		if copied.To = path.Join("/", config.WorkingDir, args[1]); config.WorkingDir == "" {
			copied.Home = config.User
		}
	}
	if strings.HasSuffix(args[1], "/") {
		copied.To += "/"
	}
	return copied, nil
}
