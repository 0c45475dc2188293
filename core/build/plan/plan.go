// Package plan is what a Dockerfile, a Compose file or one of E2B's templates comes to: stages of steps, with every
// variable expanded. The builder carries out plans, and knows none of those formats. It runs on every system.
package plan

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/forkd/forkd/core/build/filetree"
)

const (
	// Scratch is the image that has no files.
	Scratch = "scratch"
	// SnapshotScheme begins an image that is a snapshot's disk.
	SnapshotScheme = "snapshot://"
)

// Config is an image's configuration.
type Config = dockerspec.DockerOCIImageConfig

// Frontend turns one format into a plan. It is plain data, by which equal requests are known.
type Frontend interface {
	// Uploads returns the ids of those that Plan may ask for.
	Uploads() []string
	Plan(Inputs) (*Plan, error)
}

// Inputs are what a frontend may ask for.
type Inputs struct {
	Upload func(id string) (*filetree.Tree, error)
	// Image is nil for a rough plan, which takes every image's configuration to be empty.
	Image func(reference string) (Config, error)
}

// From returns a stage that begins with an image.
func (in Inputs) From(reference string) (stage *Stage, err error) {
	if stage = (&Stage{Image: reference}); in.Image != nil && reference != Scratch {
		stage.Config, err = in.Image(reference)
	}
	return stage, err
}

// Plan is a whole build.
type Plan struct {
	Target *Stage
	// KeepsRecipe means that the target stands on a snapshot, whose warm and start are run at each boot.
	KeepsRecipe bool
	// StartsAtHome has commands start in their user's home where the target has no working directory, and not in the root.
	StartsAtHome bool
	// Start is a shell command that brings up Services, and Ready one that succeeds once they are up.
	Start, Ready string
	Services     []string
}

// Stage is a root file system in the making.
type Stage struct {
	// Name is for the log.
	Name string
	// It begins with an Image, or as its Parent ends.
	Image  string
	Parent *Stage
	Steps  []Step
	Config Config
}

// Step changes a stage's files. One of Run, Copy, Mkdir and Load is set.
type Step struct {
	// Title is for the log, and Where begins its errors.
	Title, Where string
	// Fresh has it done even if it is cached.
	Fresh bool

	Run   *Run
	Copy  *Copy
	Mkdir *Mkdir
	Load  *Load
}

// Run is a command, of which nothing lasts but its changes to the disk.
type Run struct {
	Args, Env []string
	Dir, User string
	Mounts    []Mount
	// Proxies are variables that the result is taken not to depend on.
	Proxies []string `json:"-"`
}

// The kinds of Mount.
const (
	BindMount   = "bind"
	CacheMount  = "cache"
	TmpfsMount  = "tmpfs"
	SecretMount = "secret"
)

// Mount is there while a command runs.
type Mount struct {
	Kind string
	// Target is absolute. A secret that has only a Variable has none.
	Target   string
	ReadOnly bool
	// ID names a cache or a secret.
	ID string
	// Variable gets a secret's value.
	Variable       string
	Required       bool
	UID, GID, Mode uint32
	// Source is what a bind mount shows.
	Source Source `json:"-"`
}

// Source is files to copy: those that are at hand, or those of another stage, or a download.
type Source struct {
	Files []filetree.File
	// Pattern is an absolute glob in Stage.
	Stage   *Stage
	Pattern string
	// Checksum, if set, is the digest that the download of URL must have.
	URL, Checksum string
	// Unpack copies the contents of a file that is a tar.
	Unpack bool
}

// Copy puts files, and the contents of directories, at a path.
type Copy struct {
	Sources []Source `json:"-"`
	// To is absolute. With a slash at its end it is a directory.
	To string
	// Owner is as chown takes it, and Mode as chmod does. Without them, files from another stage keep theirs.
	Owner, Mode string
	// Home, if set, is the user in whose home directory To begins.
	Home string
}

// Mkdir makes a directory and its parents. Those that it makes belong to Owner.
type Mkdir struct{ Path, Owner string }

// Load gives the guest's Docker a stage as the image Name.
type Load struct {
	Name  string
	Stage *Stage `json:"-"`
}

// Sources returns all that a step reads.
func (s Step) Sources() (sources []Source) {
	switch {
	case s.Copy != nil:
		return s.Copy.Sources
	case s.Load != nil:
		return []Source{{Stage: s.Load.Stage, Pattern: "/"}}
	case s.Run != nil:
		for _, m := range s.Run.Mounts {
			sources = append(sources, m.Source)
		}
	}
	return sources
}

// Stages returns those that the target needs, each after all that it needs itself.
func (p *Plan) Stages() (stages []*Stage) {
	var add func(*Stage)
	add = func(stage *Stage) {
		if stage == nil || slices.Contains(stages, stage) {
			return
		}
		for _, step := range stage.Steps {
			for _, source := range step.Sources() {
				add(source.Stage)
			}
		}
		add(stage.Parent)
		stages = append(stages, stage)
	}
	add(p.Target)
	return stages
}

// Images returns the references of those that it begins with, other than scratch and snapshots.
func (p *Plan) Images() (references []string) {
	for _, stage := range p.Stages() {
		if image := stage.Image; image != "" && image != Scratch && !strings.HasPrefix(image, SnapshotScheme) && !slices.Contains(references, image) {
			references = append(references, image)
		}
	}
	return references
}

// Root returns the stage that has this one's image.
func (s *Stage) Root() *Stage {
	for s.Parent != nil {
		s = s.Parent
	}
	return s
}

// SetEnv returns NAME=value entries with one set. It keeps the place of a name that was there.
func SetEnv(env []string, name, value string) []string {
	env = slices.Clone(env)
	if at := slices.IndexFunc(env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }); at >= 0 {
		env[at] = name + "=" + value
		return env
	}
	return append(env, name+"="+value)
}

// ErrNoUser is wrapped by the error for a command whose user the guest does not have.
var ErrNoUser = errors.New("the guest has no user")

// StepError is the failure of one step.
type StepError struct {
	Step Step
	Err  error
}

func (e *StepError) Error() string { return fmt.Sprintf("%s: %v", e.Step.Where, e.Err) }
func (e *StepError) Unwrap() error { return e.Err }
