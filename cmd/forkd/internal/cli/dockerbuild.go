package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/compose"
	"github.com/forkd/forkd/core/build/dockerfile"
	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/image/oci"
)

// dockerFlags are those of `docker build`.
type dockerFlags struct {
	args, secrets []string
	target        string
}

func (f *dockerFlags) bind(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringArrayVar(&f.args, "build-arg", nil, "give an ARG its `NAME=value`, or pass on NAME from here")
	flags.StringVar(&f.target, "target", "", "the Dockerfile's stage to build (default: the last)")
	flags.StringArrayVar(&f.secrets, "secret", nil, "offer a RUN the secret `id=ID,src=FILE` or id=ID,env=NAME")
}

func (f *dockerFlags) apply(request *api.SnapshotRequest, from source) error {
	if from.kind == templateFile && (len(f.args)+len(f.secrets) > 0 || f.target != "") {
		return usageError("--build-arg, --target and --secret are for a Dockerfile, and %s is a template", from.file)
	} else if from.kind == composeFile && f.target != "" {
		return usageError("--target is for a Dockerfile: a Compose file has build.target")
	}
	request.Target, request.BuildArgs, request.Secrets = f.target, map[string]string{}, map[string][]byte{}
	for _, entry := range f.args {
		name, value, isSet := strings.Cut(entry, "=")
		if !isSet { // as in Docker, the ARG keeps its default unless the variable is set here
			value, isSet = os.LookupEnv(name)
		}
		if isSet {
			request.BuildArgs[name] = value
		}
	}
	for _, entry := range f.secrets {
		id, value, err := readBuildSecret(entry)
		if request.Secrets[id] = value; err != nil {
			return err
		}
	}
	return nil
}

func readBuildSecret(entry string) (id string, value []byte, err error) {
	fields := map[string]string{}
	for field := range strings.SplitSeq(entry, ",") {
		key, text, _ := strings.Cut(field, "=")
		if fields[key] = text; !slices.Contains([]string{"id", "src", "source", "env", "type"}, key) {
			fields["id"] = ""
			break
		}
	}
	id, file := fields["id"], cmp.Or(fields["src"], fields["source"])
	if id == "" {
		return "", nil, usageError("--secret takes id=ID,src=FILE or id=ID,env=NAME")
	} else if file != "" && fields["type"] != "env" {
		value, err = os.ReadFile(file)
		return id, value, err
	}
	name := cmp.Or(fields["env"], file, id)
	text, isSet := os.LookupEnv(name)
	if !isSet {
		return "", nil, usageError("--secret %s: the variable %s is not set", id, name)
	}
	return id, []byte(text), nil
}

// addContext plans the build roughly, so that a mistake is found before anything is sent.
func (d *buildDraft) addContext(from source) (err error) {
	const context = "context"
	request, ignoreFiles := &d.request, []string{filepath.Join(from.dir, ".forkdignore")}
	var frontend plan.Frontend
	if from.kind == dockerFile {
		request.Dockerfile, request.DockerfileName = string(from.text), filepath.ToSlash(from.file)
		frontend = dockerfile.Build{Name: request.DockerfileName, Text: request.Dockerfile, Context: context, Args: request.BuildArgs, Target: request.Target}
		ignoreFiles = append(ignoreFiles, from.file+".dockerignore", filepath.Join(from.dir, ".dockerignore"))
	} else { // each of its builds has a .dockerignore of its own, which may name .env
		inside, err := filepath.Rel(absolute(from.dir), absolute(from.file))
		if err != nil || !filepath.IsLocal(inside) {
			return usageError("the Compose file %s must be within the context, %s", from.file, from.dir)
		}
		request.Compose, request.ComposeEnv = filepath.ToSlash(inside), compose.Mentioned(from.text, os.LookupEnv)
		frontend = compose.Build{Context: context, Path: request.Compose, Env: request.ComposeEnv, Args: request.BuildArgs}
	}
	if d.directory, err = template.OpenDirWith(from.dir, nil, ignoreFiles...); err != nil {
		return err
	}
	files, err := d.directory.Tree()
	if err != nil {
		return fmt.Errorf("the context %s: %w", from.dir, err)
	}
	rough, err := frontend.Plan(plan.Inputs{Upload: func(string) (*filetree.Tree, error) { return files, nil }})
	if err != nil {
		return err
	}
	d.images = rough.Images()
	d.uploads = append(d.uploads, pendingUpload{write: files.Write, sent: func(id string) { request.Context = id }})
	return nil
}

// layoutSource has a path, and perhaps the tag or the digest of one of its images.
var layoutSource = regexp.MustCompile(`^oci-layout://(.+?)(?:@(sha256:\w+)|:([\w.-]+))?$`)

// addStandIn takes a --build-context.
func (d *buildDraft) addStandIn(entry string) error {
	name, standIn, _ := strings.Cut(entry, "=")
	if d.request.BuildContexts == nil {
		d.request.BuildContexts = map[string]string{}
	}
	d.request.BuildContexts[name] = standIn
	d.images = slices.DeleteFunc(d.images, func(image string) bool { return oci.SameName(image, name) })
	if reference, ok := strings.CutPrefix(standIn, "docker-image://"); ok {
		d.images = append(d.images, reference)
	}
	layout := layoutSource.FindStringSubmatch(standIn)
	if layout == nil && (name == "" || !strings.Contains(standIn, "://")) {
		return usageError("--build-context takes NAME=oci-layout://PATH, NAME=snapshot://TAG or NAME=docker-image://REFERENCE")
	} else if layout == nil {
		return nil
	}
	upload, _, err := imageUpload(filepath.FromSlash(layout[1]))
	upload.sent = func(id string) {
		d.request.BuildContexts[name] = strings.TrimSuffix("upload:"+id+"#"+layout[2]+layout[3], "#")
	}
	d.uploads = append(d.uploads, upload)
	return err
}
