package build

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/vm"
)

// modulesMinDiskMiB leaves a smaller disk wholly to its user.
const modulesMinDiskMiB = 512

// kernelWithModules returns forkd's kernel, and whether a machine gets its modules.
func (s *session) kernelWithModules(machine vm.Machine) (image.Kernel, bool) {
	kernel, err := s.catalog.Images.Kernel()
	return kernel, err == nil && kernel.ELF == machine.Kernel && machine.DiskMiB >= modulesMinDiskMiB
}

// installModules puts the kernel's modules on the disk of a guest that has booted, unless they are there.
// A third disk would cost every child's restore, and the initramfs every guest's memory.
func (s *session) installModules(ctx context.Context) error {
	kernel, wanted := s.kernelWithModules(s.machine)
	if !wanted {
		return nil
	}
	g, dir := s.vm.Guest, path.Join(wire.ModulesDir, kernel.Release)
	if _, err := g.Stat(ctx, guest.Path{Name: path.Join(dir, image.ModuleTreeEnd)}, false); !errors.Is(err, errdefs.NotFound) {
		return err
	} else if _, err := g.Stat(ctx, guest.Path{Name: wire.DiskDir}, false); errors.Is(err, errdefs.NotFound) {
		return nil // its agent is too old to load them
	}
	tree, err := s.catalog.Images.ModuleTree(ctx, kernel)
	if err != nil {
		return err
	}
	archive, err := os.Open(s.catalog.Images.Path(tree))
	if err != nil {
		return err
	}
	defer archive.Close()
	if err = g.Extract(ctx, guest.Path{Name: dir}, archive, guest.ExtractOptions{}); errors.Is(err, errdefs.DiskFull) {
		s.warn("the guest's disk has no room for the kernel's modules")
		err = g.Remove(ctx, guest.Path{Name: dir})
	}
	if err != nil {
		return fmt.Errorf("giving the guest its kernel's modules: %w", err)
	}
	return g.DropCache(ctx) // or the snapshot's memory would have them too
}

// blankSteps come before an image's layers, so that all images share one copy of the modules, which the boot installs.
func (j *job) blankSteps(machine vm.Machine) []cachedStep {
	kernel, wanted := j.session.kernelWithModules(machine)
	if !wanted {
		return nil
	}
	tidy := func(ctx context.Context, g *guest.Client) error {
		return g.Remove(ctx, guest.Path{Name: "/lost+found"})
	}
	return []cachedStep{{key: string(kernel.Modules), diskOnly: true, isContent: true, work: tidy}}
}
