package snapshot

import (
	"cmp"
	"context"
	"errors"
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/host"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/instance"
)

// Recipe says how to make a parent. Zero values take the defaults.
type Recipe struct {
	Tag    string
	Labels map[string]string
	// From is the tag of a snapshot to build on, whose sizes are then the defaults.
	From string
	// Kernel and RootFS are files on the host, in place of forkd's own.
	Kernel, RootFS     string
	VCPUs              int
	MemoryMiB, DiskMiB int64
	Env                map[string]string
	// Run holds shell commands, and Warm is Python that runs after them.
	Run  []string
	Warm string
}

const (
	defaultMemoryMiB, minMemoryMiB = 512, 192
	defaultDiskMiB, minDiskMiB     = 10 << 10, 64
	maxDiskMiB                     = 1 << 20
	maxMemoryMiB                   = 1 << 22
	maxVCPUs                       = 32
)

// shape lays the recipe's sizes over a machine's.
func (r Recipe) shape(machine instance.Machine) (instance.Machine, error) {
	if r.From != "" && (r.Kernel != "" || r.RootFS != "") {
		return machine, errdefs.Invalid.Errorf("from excludes kernel and rootfs: a snapshot keeps those that it was made with")
	}
	if r.DiskMiB != 0 && r.DiskMiB < machine.DiskMiB {
		return machine, errdefs.Invalid.Errorf("disk_mib is %d, and the disk of %s cannot shrink from %d", r.DiskMiB, r.From, machine.DiskMiB)
	}
	machine.VCPUs = cmp.Or(r.VCPUs, machine.VCPUs, 1)
	machine.MemoryMiB = cmp.Or(r.MemoryMiB, machine.MemoryMiB, defaultMemoryMiB)
	machine.DiskMiB = cmp.Or(r.DiskMiB, machine.DiskMiB, defaultDiskMiB)
	return machine, errors.Join(
		CheckTag(r.Tag), checkShape(machine, max(host.TotalMemory()>>20, defaultMemoryMiB)),
		guest.CheckEnv(r.Env), guest.CheckText("run", r.Run...))
}

func checkShape(machine instance.Machine, mostMemoryMiB int64) error {
	return errors.Join(
		within("vcpus", int64(machine.VCPUs), 1, maxVCPUs),
		within("memory_mib", machine.MemoryMiB, minMemoryMiB, mostMemoryMiB),
		within("disk_mib", machine.DiskMiB, minDiskMiB, maxDiskMiB))
}

func within(name string, value, least, most int64) error {
	if value < least || value > most {
		return errdefs.Invalid.Errorf("%s is %d, and must be from %d to %d", name, value, least, most)
	}
	return nil
}

// gather fills in the machine's kernel, initramfs and image, and returns the image's environment.
func (b *Builder) gather(ctx context.Context, recipe Recipe, machine *instance.Machine) (env []string, err error) {
	images := b.Catalog.Images
	var root image.Image
	if recipe.RootFS == "" {
		root, err = images.PythonImage()
	} else if err = checkExt4(recipe.RootFS); err == nil {
		root.Root, err = images.Import(ctx, recipe.RootFS)
	}
	if err != nil {
		return nil, err
	}
	kernel, err := images.Kernel()
	if err != nil {
		return nil, err
	}
	machine.Kernel, machine.Image = kernel.ELF, root.Root
	if recipe.Kernel != "" {
		if machine.Kernel, err = images.ImportKernel(ctx, recipe.Kernel); err != nil {
			return nil, err
		}
	}
	machine.Initramfs, err = images.Initramfs(ctx, kernel, b.Agent, image.GuestModules)
	return root.Env, err
}

// checkExt4 spares the caller a copy and a boot that could only fail.
func checkExt4(path string) error {
	const magicOffset, magic = 1080, "\x53\xef"
	if info, err := os.Stat(path); err != nil {
		return errdefs.Invalid.Errorf("rootfs: %w", err)
	} else if !info.Mode().IsRegular() {
		return errdefs.Invalid.Errorf("rootfs: %s is not a regular file", path)
	}
	file, err := os.Open(path)
	if err != nil {
		return errdefs.Invalid.Errorf("rootfs: %w", err)
	}
	defer file.Close()
	found := make([]byte, len(magic))
	if _, err := file.ReadAt(found, magicOffset); err != nil || string(found) != magic {
		return errdefs.Invalid.Errorf("rootfs: %s is not an ext4 file system", path)
	}
	return nil
}
