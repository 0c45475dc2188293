package build

import (
	"cmp"
	"context"
	"encoding/json"
	"os"
	"path"
	"strings"

	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

// acquireBase acquires the snapshot to build on, if there is one, and settles the sizes.
func (j *job) acquireBase(ctx context.Context) (err error) {
	if j.From != "" {
		if j.from, err = j.service.catalog.Acquire(ctx, j.From); err != nil {
			return err
		}
		j.machine, j.inherited = j.from.Machine, j.from.Defaults
	}
	j.machine, err = j.shape(j.machine)
	return err
}

// onDefaultImage means that the recipe names no base.
func (r Recipe) onDefaultImage() bool {
	return r.From == "" && r.Image == "" && r.RootFS == "" && r.Frontend == nil
}

// identify finds out what the base is today, and returns a digest of all the build's inputs.
func (j *job) identify(ctx context.Context) (inputs string, err error) {
	if j.From != "" && j.from == nil {
		if err := j.ensureShipped(ctx, j.From); err != nil {
			return "", err
		}
		if err := j.acquireBase(ctx); err != nil {
			return "", err
		}
	}
	given, base := j.Recipe, ""
	switch {
	case j.from != nil:
		base = j.from.ID
	case j.Frontend != nil:
		if base, err = j.makePlan(ctx); err != nil {
			return "", err
		}
		given.Frontend, given.StandIns = nil, nil
	case j.Image != "":
		reference := j.standInFor(j.Image)
		if strings.HasPrefix(reference, plan.SnapshotScheme) {
			return "", errdefs.Invalid.Errorf("a snapshot cannot stand in for a template's image: name it in from")
		} else if j.ImageName != "" {
			reference += "#" + j.ImageName
		}
		if j.image, err = j.openImage(ctx, reference); err != nil {
			return "", err
		}
		j.inherit(j.image.Config)
		// The same image may come under any name.
		given.Image, given.ImageName, given.StandIns, base = "", "", nil, j.image.ID
	}
	if j.Entrypoint && len(j.config.Entrypoint)+len(j.config.Cmd) == 0 {
		return "", errdefs.Invalid.Errorf("entrypoint is asked for, and the image has neither ENTRYPOINT nor CMD")
	}
	images := j.service.catalog.Images
	if j.Kernel != "" {
		if j.machine.Kernel, err = images.ImportKernel(ctx, j.Kernel); err != nil {
			return "", err
		}
	}
	if j.RootFS != "" {
		if j.machine.Image, err = images.Import(ctx, j.RootFS); err != nil {
			return "", err
		}
	}
	return given.digest(base, j.machine), nil
}

func (j *job) ensureShipped(ctx context.Context, tag string) error {
	if j.service.lacksShipped(ctx, tag) {
		j.log.Line("building " + tag + " first")
	}
	return j.service.Ensure(ctx, tag)
}

func (j *job) inherit(config plan.Config) {
	j.config, j.inherited = &config, recipe.Defaults{Env: config.Env, Dir: config.WorkingDir, User: config.User}
}

// setBase gives the session its machine and its base.
func (j *job) setBase(ctx context.Context) error {
	if j.from == nil {
		if err := j.gather(ctx); err != nil {
			return err
		}
	}
	j.defaults = recipe.Defaults{Env: guest.MergeEnv(j.inherited.Env, j.Env), Dir: j.inherited.Dir, User: cmp.Or(j.User, j.inherited.User)}
	if j.Workdir != "" {
		j.defaults.Dir = j.resolve(j.Workdir)
	}
	j.hasWorkdir = j.defaults.Dir == "" || (j.from != nil && j.defaults.Dir == j.from.Dir)
	if j.from == nil {
		j.session.setBase(j.machine, nil)
		return nil
	}
	local, err := j.service.Restorable(ctx, j.from, snapshot.Size{}, 0)
	if err != nil {
		return err
	}
	defer j.service.catalog.Release(ctx, local.Ref())
	j.machine.Kernel, j.machine.Initramfs = local.Machine.Kernel, local.Machine.Initramfs // a remake may have a newer agent
	j.session.setBase(j.machine, local)
	return nil
}

// isResize means that the base's disk is booted, and its memory is left behind.
func (j *job) isResize() bool {
	return j.from != nil && (j.machine.VCPUs != j.from.Machine.VCPUs || j.machine.MemoryMiB != j.from.Machine.MemoryMiB || j.machine.DiskMiB != j.from.Machine.DiskMiB)
}

// maxImageConfig keeps a manifest small, whatever labels an image has.
const maxImageConfig = 64 << 10

// describe records in a manifest how the snapshot was made.
func (j *job) describe(m *snapshot.Manifest, inputs string) {
	m.Inputs, m.Defaults, m.Recipe, m.Remakeable = inputs, j.defaults, recipe.Recipe{Complete: true}.With(j.stage()), true
	if encoded, _ := json.Marshal(j.config); j.config != nil && len(encoded) <= maxImageConfig {
		m.ImageConfig = encoded
	}
	if kept := j.planned.keptBase(); kept != nil {
		m.Recipe = kept.Recipe.With(j.stage())
	}
	if j.from != nil {
		// Memory that is inherited from a branch cannot be made again.
		m.Recipe, m.Remakeable = j.from.Recipe.With(j.stage()), j.from.Remakeable || (j.isResize() && j.from.Recipe.Complete)
	}
}

// resolve makes a guest's path absolute.
func (j *job) resolve(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", j.defaults.Dir, name)
}

// gather fills in the machine's kernel, initramfs and image, and fetches those that the data directory lacks.
func (j *job) gather(ctx context.Context) error {
	images, options := j.service.catalog.Images, j.imageOptions()
	kernel, err := images.EnsureKernel(ctx, options)
	if err != nil {
		return err
	}
	var root image.Image
	if j.image != nil || j.planned != nil {
		root, err = images.EmptyImage(ctx)
	} else if j.onDefaultImage() {
		var packages []string
		if j.packagesInImage() {
			packages = j.Packages
		}
		options.Refresh = j.NoCache && len(packages) > 0
		root, err = images.EnsurePythonImage(ctx, options, packages...)
		j.inherited.Env = root.Env
	}
	if err != nil {
		return err
	}
	j.machine.Kernel, j.machine.Image = cmp.Or(j.machine.Kernel, kernel.ELF), cmp.Or(j.machine.Image, root.Root)
	j.machine.Initramfs, err = images.Initramfs(ctx, kernel, j.service.options.Agent, image.GuestModules)
	return err
}

func (j *job) imageOptions() image.Options {
	return image.Options{Progress: j.log.Line, DebianMirror: j.service.options.DebianMirror, Suite: j.Debian}
}

// checkRootFS spares the caller a copy and a boot that could only fail.
func checkRootFS(name string) error {
	const magicOffset, magic = 1080, "\x53\xef"
	if name == "" {
		return nil
	}
	if info, err := os.Stat(name); err != nil {
		return errdefs.Invalid.Errorf("rootfs: %w", err)
	} else if !info.Mode().IsRegular() {
		return errdefs.Invalid.Errorf("rootfs: %s is not a regular file", name)
	}
	file, err := os.Open(name)
	if err != nil {
		return errdefs.Invalid.Errorf("rootfs: %w", err)
	}
	defer file.Close()
	found := make([]byte, len(magic))
	if _, err := file.ReadAt(found, magicOffset); err != nil || string(found) != magic {
		return errdefs.Invalid.Errorf("rootfs: %s is not an ext4 file system", name)
	}
	return nil
}
