// Package compose plans the build of a Compose file, which compose-go reads: one guest of the template docker that has
// every service's image, and runs the stack. It reads nothing but the project's own files, and runs on every system.
package compose

import (
	"cmp"
	_ "embed"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"path"
	"slices"
	"strings"

	"github.com/compose-spec/compose-go/v2/types"

	"github.com/forkd/forkd/core/build/dockerfile"
	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	// Dir is the project's directory in the guest.
	Dir = "/srv/compose"
	// File is the Compose file there, with every variable filled in and no build left.
	File = Dir + "/compose.yaml"

	template    = plan.SnapshotScheme + "docker"
	upMarker    = "/run/compose-up"
	maxServices = 64
)

//go:embed up.sh
var upScript string

// FileNames are the names under which a Compose file is looked for.
var FileNames = []string{"compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"}

// Build is a Compose file, and what `docker compose` would be given with it.
type Build struct {
	// Context is the id of an upload, and Path the file's in that.
	Context, Path string
	// Texts, if there are any, are merged in order and read in the place of that file.
	Texts []string `json:",omitempty"`
	// Env has the variables that the file may use, beside those of its .env.
	Env map[string]string
	// Args are laid over each service's build arguments.
	Args map[string]string
}

// Uploads returns the context.
func (b Build) Uploads() []string { return []string{b.Context} }

// Plan refuses what forkd cannot build or run.
func (b Build) Plan(in plan.Inputs) (*plan.Plan, error) {
	files, err := in.Upload(b.Context)
	if err != nil {
		return nil, err
	}
	p := &project{Build: b, in: in, files: files}
	planned, err := p.plan()
	if err != nil && !errors.As(err, new(errdefs.Class)) {
		err = errdefs.Invalid.Errorf("%.2000s", err.Error())
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", b.Path, err)
	}
	return planned, nil
}

// project is one that is being planned. Its paths are the guest's: the context is at Dir.
type project struct {
	Build
	*types.Project
	in    plan.Inputs
	files *filetree.Tree
}

func (p *project) plan() (_ *plan.Plan, err error) {
	if p.Project, err = p.load(); err != nil {
		return nil, err
	}
	names := p.ServiceNames()
	if len(names) == 0 || len(names) > maxServices {
		return nil, fmt.Errorf("it has %d services to run, and must have from 1 to %d", len(names), maxServices)
	}
	guest, err := p.in.From(template)
	if err != nil {
		return nil, err
	}
	copies, err := p.copies()
	if err != nil {
		return nil, err
	}
	loads, err := p.loads(names)
	if err != nil {
		return nil, err
	}
	written, err := p.write()
	guest.Steps, guest.Config.WorkingDir = slices.Concat(loads, copies, []plan.Step{written}), Dir
	return &plan.Plan{Target: guest, KeepsRecipe: true, Start: "marker=" + upMarker + " file=" + File + "\n" + upScript, Ready: "test -e " + upMarker, Services: names}, err
}

// loads gives each service an image in the guest. Those that are built come last, since they change most often.
func (p *project) loads(names []string) ([]plan.Step, error) {
	var pulled, built []plan.Step
	// A service may use the image that another builds.
	images := map[string]string{}
	for _, isBuilt := range []bool{true, false} {
		for _, name := range names {
			service := p.Services[name]
			if (service.Build != nil) != isBuilt {
				continue
			}
			if err := checkSupported(service); err != nil {
				return nil, fmt.Errorf("the service %s: %w", name, err)
			}
			if isBuilt || images[service.Image] == "" {
				step, err := p.loadOf(service)
				if err != nil {
					return nil, fmt.Errorf("the service %s: %w", name, err)
				}
				if images[service.Image] = step.Load.Name; isBuilt {
					built = append(built, step)
				} else {
					pulled = append(pulled, step)
				}
			}
			service.Image, service.PullPolicy = images[service.Image], types.PullPolicyNever
			p.Services[name] = service
		}
	}
	return append(pulled, built...), nil
}

func checkSupported(service types.ServiceConfig) error {
	reserved := cmp.Or(cmp.Or(service.Deploy, &types.DeployConfig{}).Resources.Reservations, &types.Resource{})
	switch {
	case len(service.Gpus)+len(reserved.Devices) > 0 || service.Runtime == "nvidia":
		return errors.New("it asks for a GPU, and a guest has none")
	case service.Provider != nil || len(service.Models) > 0:
		return errors.New("provider and models are not supported")
	case !slices.Contains([]string{"", "linux", "linux/amd64", "linux/x86_64"}, service.Platform):
		return fmt.Errorf("the platform %.60q is not supported: guests are linux/amd64", service.Platform)
	}
	return nil
}

func (p *project) loadOf(service types.ServiceConfig) (step plan.Step, err error) {
	// A digest is not a name that Docker can give an image.
	name, _, _ := strings.Cut(service.Image, "@")
	if name != service.Image || name == "" {
		name = strings.ToLower(p.Name + "-" + service.Name)
	}
	step = plan.Step{Title: "load " + name, Where: "the service " + service.Name, Load: &plan.Load{Name: name}}
	if service.Build == nil {
		step.Load.Stage, err = p.in.From(service.Image)
	} else {
		step.Load.Stage, err = p.build(service.Build)
	}
	if err == nil {
		for _, stage := range (&plan.Plan{Target: step.Load.Stage}).Stages() {
			stage.Name = strings.TrimSpace(service.Name + " " + stage.Name)
		}
	}
	return step, err
}

func (p *project) build(config *types.BuildConfig) (*plan.Stage, error) {
	if len(config.AdditionalContexts)+len(config.SSH)+len(config.Secrets) > 0 {
		return nil, errors.New("additional_contexts, secrets and ssh are not supported in a build")
	}
	context, err := p.find(config.Context)
	if err != nil {
		return nil, fmt.Errorf("its build's context: %w", err)
	}
	b := dockerfile.Build{Name: "dockerfile_inline", Text: config.DockerfileInline, Target: config.Target, Args: config.Args.ToMapping()}
	ignoreFiles := []string{path.Join(config.Context, ".dockerignore")}
	if b.Text == "" {
		name := config.Dockerfile
		if !path.IsAbs(name) {
			name = path.Join(config.Context, name)
		}
		text, err := p.read(name)
		if err != nil {
			return nil, err
		}
		b.Name, b.Text, ignoreFiles = relative(name), string(text), append([]string{name + ".dockerignore"}, ignoreFiles...)
	}
	maps.Copy(b.Args, p.Args)
	var patterns []byte
	for _, name := range ignoreFiles {
		if patterns, err = p.read(name); err == nil {
			break
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	ignore, err := filetree.ParseIgnore(patterns)
	if err != nil {
		return nil, err
	}
	files, err := context.Tree(ignore)
	if err != nil {
		return nil, err
	}
	return b.Stage(p.in, files)
}

// copies puts in the guest the project's files that containers mount. Any other absolute path is the guest's own.
func (p *project) copies() (steps []plan.Step, err error) {
	var required, optional []string
	for _, service := range p.Services {
		for _, volume := range service.Volumes {
			if volume.Type == types.VolumeTypeBind {
				optional = append(optional, volume.Source)
			}
		}
	}
	for _, config := range p.Configs {
		required = append(required, config.File)
	}
	for _, secret := range p.Secrets {
		required = append(required, secret.File)
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(slices.Concat(required, optional)))) {
		if name == "" || !strings.HasPrefix(name+"/", path.Dir(Dir)+"/") {
			continue
		}
		found, err := p.find(name)
		if errors.Is(err, fs.ErrNotExist) && !slices.Contains(required, name) {
			continue // Docker makes a directory
		} else if err != nil {
			return nil, err
		}
		steps = append(steps, copyStep(found, name))
	}
	return steps, nil
}

func copyStep(file filetree.File, to string) plan.Step {
	return plan.Step{Title: "copy " + relative(to), Where: relative(to), Copy: &plan.Copy{Sources: []plan.Source{{Files: []filetree.File{file}}}, To: to}}
}

// write returns the step that gives the guest its Compose file.
func (p *project) write() (plan.Step, error) {
	for name, service := range p.Services {
		service.Build, service.Develop, service.Profiles = nil, nil, nil
		p.Services[name] = service
	}
	p.DisabledServices, p.Extensions = nil, nil
	text, err := p.MarshalYAML()
	if err != nil {
		return plan.Step{}, err
	}
	tree := filetree.New()
	err = tree.Add(File, 0o600, strings.ReplaceAll(string(text), "$", "$$")) // or Compose would expand it again
	file, _ := tree.Find(File)
	return copyStep(file, File), err
}
