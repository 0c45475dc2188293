package build

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
)

const (
	defaultMemoryMiB = 512
	defaultDiskMiB   = 10 << 10
	maxSteps         = 256
	maxPackages      = 1000
	// maxSecret is Docker's limit.
	maxSecret = 500 << 10
	// uploadScheme begins an image that is an upload, and not in a registry.
	uploadScheme = "upload:"
)

// Recipe says how to make a parent. Zero values take the defaults.
type Recipe struct {
	Tag    string
	Labels map[string]string
	// From is the tag of a snapshot to build on, whose sizes are then the defaults.
	From string
	// Image is a registry's reference, or "upload:" and an upload. ImageName picks one of an upload's several.
	Image, ImageName string
	// Kernel and RootFS are files on the host, in place of forkd's own.
	Kernel, RootFS     string
	VCPUs              int
	MemoryMiB, DiskMiB int64
	Env                map[string]string
	Workdir, User      string
	Packages           []string
	Steps              []Step
	// Warm is Python. Start and Ready are shell commands.
	Warm, Start, Ready string
	ReadyTimeout       time.Duration

	// Debian is the release of the default image.
	Debian string `json:",omitempty"`
	// Frontend, such as a Dockerfile, takes the place of the base, the packages and the copies.
	Frontend plan.Frontend `json:",omitempty"`
	// StandIns has what to use in place of images, by their names: an upload, a snapshot or another image.
	StandIns map[string]string `json:",omitempty"`
	// Entrypoint takes Start and Ready from the image's ENTRYPOINT, CMD and HEALTHCHECK.
	Entrypoint bool `json:",omitempty"`
}

// Step is a shell command or a copy.
type Step struct {
	Run  string
	Copy *Copy
}

// Copy unpacks an upload in a directory. Owner defaults to root.
type Copy struct{ Upload, To, Owner string }

// Request is a recipe and how to go about it.
type Request struct {
	Recipe
	// Credentials are for the build's only registry, and Logins for each of several, by its host.
	Credentials oci.Credentials
	Logins      map[string]oci.Credentials
	// Secrets are what a RUN can mount, by id. They are no part of what a step is cached by.
	Secrets map[string][]byte
	// Reuse returns a tag that was built from the same inputs, and replaces one that was built from others.
	Reuse bool
	// NoCache does every step again.
	NoCache bool

	shared *bool
}

func (r Recipe) check() error {
	bases := 0
	for _, base := range []string{r.From, r.Image, r.RootFS} {
		bases += min(len(base), 1)
	}
	switch {
	case r.Frontend != nil && (bases > 0 || len(r.Packages) > 0 || r.Debian != "" || slices.ContainsFunc(r.Steps, func(s Step) bool { return s.Copy != nil })):
		return errdefs.Invalid.Errorf("dockerfile and compose exclude from, image, rootfs, debian, packages and copy: build on the result instead")
	case r.Debian != "" && bases > 0:
		return errdefs.Invalid.Errorf("debian chooses the release of the default image, so it excludes from, image and rootfs")
	case r.Entrypoint && (r.Start != "" || (r.Frontend == nil && r.Image == "")):
		return errdefs.Invalid.Errorf("entrypoint needs an image or a Dockerfile, and excludes start")
	case r.From != "" && (r.Kernel != "" || r.RootFS != ""):
		return errdefs.Invalid.Errorf("from excludes kernel and rootfs: a snapshot keeps those that it was made with")
	case bases > 1:
		return errdefs.Invalid.Errorf("image excludes from and rootfs: a build has one base")
	case r.From == r.Tag && r.From != "":
		return errdefs.Invalid.Errorf("snapshot %.80s cannot be built from itself", r.Tag)
	case r.ImageName != "" && r.imageUpload() == "":
		return errdefs.Invalid.Errorf("image_name picks one of the images in an archive or a layout, and image is neither")
	case len(r.Steps) > maxSteps:
		return errdefs.Invalid.Errorf("the build has %d steps, and the limit is %d", len(r.Steps), maxSteps)
	case len(r.Packages) > maxPackages:
		return errdefs.Invalid.Errorf("the build has %d packages, and the limit is %d", len(r.Packages), maxPackages)
	}
	errs := []error{
		label.CheckTag(r.Tag), guest.CheckEnv(r.Env), guest.CheckText("workdir", r.Workdir), guest.CheckText("user", r.User),
		guest.CheckText("start", r.Start), guest.CheckText("ready", r.Ready),
	}
	if r.Image != "" && r.imageUpload() == "" {
		errs = append(errs, oci.CheckReference(r.Image))
	}
	for name, standIn := range r.StandIns {
		errs = append(errs, checkStandIn(name, standIn))
	}
	for _, name := range r.Packages {
		errs = append(errs, template.CheckPackage(name))
	}
	for _, step := range r.Steps {
		errs = append(errs, step.check())
	}
	return cmp.Or(errs...)
}

func (r Request) checkSecrets() error {
	for id, value := range r.Secrets {
		if len(value) > maxSecret {
			return errdefs.TooLarge.Errorf("the secret %.80q has %d bytes, and the limit is 500 KiB", id, len(value))
		}
	}
	return nil
}

func (s Step) check() error {
	switch {
	case s.Copy == nil:
		return guest.CheckText("run", s.Run)
	case s.Run != "":
		return errdefs.Invalid.Errorf("a step has either run or copy")
	case s.Copy.To == "":
		return errdefs.Invalid.Errorf("copy: to must name a directory")
	}
	return guest.CheckText("copy", s.Copy.To, s.Copy.Owner)
}

func (r Recipe) imageUpload() string {
	if upload, ok := strings.CutPrefix(r.Image, uploadScheme); ok {
		return upload
	}
	return ""
}

// imageUploads returns the ids of those that hold an image.
func (r Recipe) imageUploads() (ids []string) {
	for _, image := range append(slices.Sorted(maps.Values(r.StandIns)), r.Image) {
		if id, _, isUpload := cutUpload(image); isUpload {
			ids = append(ids, id)
		}
	}
	return ids
}

func (r Recipe) uploads() []string {
	ids := r.imageUploads()
	if r.Frontend != nil {
		ids = append(ids, r.Frontend.Uploads()...)
	}
	for _, step := range r.Steps {
		if step.Copy != nil {
			ids = append(ids, step.Copy.Upload)
		}
	}
	return ids
}

// shape lays the recipe's sizes over a machine's.
func (r Recipe) shape(machine vm.Machine) (vm.Machine, error) {
	var shrinks error
	if r.DiskMiB != 0 && r.DiskMiB < machine.DiskMiB {
		shrinks = errdefs.Invalid.Errorf("disk_mib is %d, and the disk of %s cannot shrink from %d", r.DiskMiB, r.From, machine.DiskMiB)
	}
	machine.VCPUs = cmp.Or(r.VCPUs, machine.VCPUs, 1)
	machine.MemoryMiB = cmp.Or(r.MemoryMiB, machine.MemoryMiB, defaultMemoryMiB)
	machine.DiskMiB = cmp.Or(r.DiskMiB, machine.DiskMiB, defaultDiskMiB)
	return machine, errors.Join(shrinks, snapshot.CheckShape(machine, max(host.TotalMemory()>>20, defaultMemoryMiB)))
}

// digest names the recipe and more values by their content. An empty list or map counts as none.
func (r Recipe) digest(with ...any) string {
	if len(r.Labels) == 0 {
		r.Labels = nil
	}
	if len(r.Env) == 0 {
		r.Env = nil
	}
	r.Packages, r.Steps = append([]string{}, r.Packages...), append([]Step{}, r.Steps...)
	return digest(r, with)
}

func digest(values ...any) string {
	encoded, _ := json.Marshal(values) // plain data
	return fmt.Sprintf("%x", sha256.Sum256(encoded))
}

// shippedRecipe is that of a template that comes with forkd. Those copy nothing.
func shippedRecipe(t template.Template) Recipe {
	recipe := Recipe{
		Tag: t.Tag, Labels: t.Labels, Debian: t.Debian, VCPUs: t.VCPUs, MemoryMiB: t.MemoryMiB, DiskMiB: t.DiskMiB, Env: t.Env, Workdir: t.Workdir, User: t.User,
		Packages: t.Packages, Warm: t.Warm, Start: t.Start, Ready: t.Ready, ReadyTimeout: t.ReadyTimeout,
	}
	for _, step := range t.Steps {
		recipe.Steps = append(recipe.Steps, Step{Run: step.Run})
	}
	return recipe
}
