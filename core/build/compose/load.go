package compose

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path"
	"regexp"
	"strings"

	"github.com/compose-spec/compose-go/v2/dotenv"
	"github.com/compose-spec/compose-go/v2/loader"
	"github.com/compose-spec/compose-go/v2/types"
	"github.com/sirupsen/logrus"
	"go.yaml.in/yaml/v3"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/config/document"
)

// The library warns through this logger, of an obsolete version key and of each variable that is not set.
func init() { logrus.SetOutput(io.Discard) }

func relative(name string) string { return strings.TrimPrefix(name, Dir+"/") }

// find takes a path as the guest will have it.
func (p *project) find(name string) (filetree.File, error) {
	inside, ok := strings.CutPrefix(name+"/", Dir+"/")
	if !ok {
		return filetree.File{}, fmt.Errorf("%.200s is outside the build's context: name a directory that holds both it and the Compose file", path.Base(name))
	}
	found, ok := p.files.Find(inside)
	if !ok {
		return found, fmt.Errorf("%.200s: %w", relative(name), fs.ErrNotExist)
	}
	return found, nil
}

func (p *project) read(name string) ([]byte, error) {
	found, err := p.find(name)
	if err != nil {
		return nil, err
	}
	text, err := p.files.ReadText(found.Path)
	if err != nil {
		return nil, fmt.Errorf("%.200s: %w", relative(name), err)
	}
	return text, nil
}

// readVariables reads a file like .env.
func (p *project) readVariables(name, format string, known types.Mapping) (map[string]string, error) {
	text, err := p.read(name)
	if err != nil {
		return nil, err
	}
	variables := map[string]string{}
	return variables, dotenv.ParseWithFormat(bytes.NewReader(text), relative(name), variables, known.Resolve, format)
}

func (p *project) configFiles(name string) (files []types.ConfigFile, err error) {
	texts := p.Texts
	if len(texts) == 0 {
		text, err := p.read(name)
		if err != nil {
			return nil, err
		}
		texts = []string{string(text)}
	}
	left := document.MaxBytes
	for _, text := range texts {
		var keys struct{ Include any }
		if left -= len(text); left < 0 {
			return nil, errors.New("the files to merge are over the limit of 1 MiB")
		} else if yaml.Unmarshal([]byte(text), &keys) == nil && keys.Include != nil {
			return nil, errors.New("include is not supported: `docker compose config` writes one file of all")
		}
		files = append(files, types.ConfigFile{Filename: p.Path, Content: []byte(text)})
	}
	return files, nil
}

// load keeps the library from reading any file by itself, since it would read the daemon's.
func (p *project) load() (*types.Project, error) {
	file := path.Join(Dir, path.Clean("/"+p.Path))
	files, err := p.configFiles(file)
	if err != nil {
		return nil, err
	}
	dir, env := path.Dir(file), types.Mapping{}
	maps.Copy(env, p.Env)
	env["PWD"] = dir
	defaults, err := p.readVariables(dir+"/.env", "", env)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	bases := &extendedFiles{project: p, dir: dir}
	defer bases.remove()
	details := types.ConfigDetails{WorkingDir: dir, ConfigFiles: files, Environment: env.Merge(defaults)}
	loaded, err := loader.LoadWithContext(context.Background(), details, func(o *loader.Options) {
		o.SetProjectName("compose", false)
		o.SkipInclude, o.SkipResolveEnvironment, o.SkipResolveLabels, o.ResolvePaths = true, true, true, false
		o.ResourceLoaders, o.Profiles = []loader.ResourceLoader{bases}, strings.Split(env["COMPOSE_PROFILES"], ",")
	})
	if err != nil {
		return nil, err
	}
	resolvePaths(loaded, dir)
	return loaded, p.resolveVariables(loaded, env)
}

// resolvePaths does not leave that to the library, which would use the separator and the home directory of the system that it runs on.
func resolvePaths(project *types.Project, dir string) {
	resolve := func(name *string) {
		if *name = strings.ReplaceAll(*name, `\`, "/"); *name != "" && !path.IsAbs(*name) && !strings.HasPrefix(*name, "~") {
			*name = path.Join(dir, *name)
		}
	}
	for _, service := range project.Services {
		if service.Build != nil {
			resolve(&service.Build.Context)
		}
		for i := range service.EnvFiles {
			resolve(&service.EnvFiles[i].Path)
		}
		for i := range service.LabelFiles {
			resolve(&service.LabelFiles[i])
		}
		for i, volume := range service.Volumes {
			if volume.Type == types.VolumeTypeBind {
				resolve(&service.Volumes[i].Source)
			}
		}
	}
	for name, config := range project.Configs {
		resolve(&config.File)
		project.Configs[name] = config
	}
	for name, secret := range project.Secrets {
		resolve(&secret.File)
		project.Secrets[name] = secret
	}
}

// resolveVariables folds each service's env_file and label_file into the project.
func (p *project) resolveVariables(project *types.Project, env types.Mapping) error {
	for name, service := range project.Services {
		variables, labels := types.MappingWithEquals{}, types.Labels{}
		for _, file := range service.EnvFiles {
			read, err := p.readVariables(file.Path, file.Format, env)
			if err != nil && (bool(file.Required) || !errors.Is(err, fs.ErrNotExist)) {
				return fmt.Errorf("the env_file of %s: %w", name, err)
			}
			variables.OverrideBy(types.Mapping(read).ToMappingWithEquals())
		}
		for _, file := range service.LabelFiles {
			read, err := p.readVariables(file, "", env)
			if err != nil {
				return fmt.Errorf("the label_file of %s: %w", name, err)
			}
			maps.Copy(labels, read)
		}
		maps.Copy(labels, service.Labels)
		service.Environment = variables.OverrideBy(service.Environment.Resolve(env.Resolve).RemoveEmpty())
		service.Labels, service.EnvFiles, service.LabelFiles = labels, nil, nil
		project.Services[name] = service
	}
	for name, secret := range project.Secrets {
		if secret.Environment != "" {
			return fmt.Errorf("the secret %s comes from the environment, which is not supported: give it a file", name)
		}
	}
	return nil
}

// extendedFiles gives the library a copy of each file that an extends names.
type extendedFiles struct {
	project *project
	dir     string
	copies  []string
}

func (e *extendedFiles) Accept(string) bool     { return true }
func (e *extendedFiles) Dir(name string) string { return path.Dir(name) }

func (e *extendedFiles) Load(_ context.Context, name string) (string, error) {
	const most = 100
	if len(e.copies) >= most {
		return "", fmt.Errorf("extends names over %d files", most)
	}
	text, err := e.project.read(path.Join(e.dir, name))
	if err != nil {
		return "", err
	} else if path.Dir(name) != "." {
		return "", fmt.Errorf("extends names %.200s, and only a file beside this one is supported", name)
	}
	file, err := os.CreateTemp("", "forkd-compose-")
	if err != nil {
		return "", err
	}
	e.copies = append(e.copies, file.Name())
	_, err = file.Write(text)
	return file.Name(), errors.Join(err, file.Close())
}

func (e *extendedFiles) remove() {
	for _, name := range e.copies {
		_ = os.Remove(name)
	}
}

var word = regexp.MustCompile(`\w+`)

// Mentioned returns the variables whose names are in a Compose file's text, so that a client need send no others.
func Mentioned(text []byte, lookup func(name string) (string, bool)) map[string]string {
	env := map[string]string{}
	for _, name := range append(word.FindAllString(string(text), -1), "COMPOSE_PROFILES") {
		if value, isSet := lookup(name); isSet {
			env[name] = value
		}
	}
	return env
}
