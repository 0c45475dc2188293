package snapshot

import (
	"context"
	"errors"
	"os"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// settleTime lets the guest's kernel finish the work that it has put off, or every child would do it.
const settleTime = 500 * time.Millisecond

var parentIdentity = guest.Identity{Hostname: "forkd", Reseed: true}

// Renew does to the running guest what is done to each child. Work may call it.
func (s *Session) Renew(ctx context.Context) error { return s.vm.Renew(ctx, parentIdentity) }

func (s *Session) stop(ctx context.Context) error {
	vm := s.vm
	if s.vm = nil; vm == nil {
		return nil
	}
	return vm.Destroy(ctx, errors.New("the build has ended"))
}

func (s *Session) onImageLayer() bool { return s.head != nil && len(s.head.MemoryLayers()) == 0 }

// continuesChain is false where the disk is blank, or is copied from a snapshot whose machine has another shape or that is being remade.
func (s *Session) continuesChain() bool {
	return s.onImageLayer() || (s.head != nil && s.head.Machine == s.machine && !s.remaking)
}

// run leaves the site with a VM that is at its head.
func (s *Session) run(ctx context.Context, step Step) (err error) {
	// The guest that unpacked an image has its memory full of it, and was booted without it.
	if s.onImageLayer() && !step.DiskOnly {
		err = s.stop(ctx)
	}
	if err != nil || s.vm != nil {
		return err
	}
	c, origin := s.builder.Catalog, vm.Origin{}
	if s.continuesChain() {
		origin, err = c.Origin(ctx, s.head, s.onImageLayer())
	} else {
		origin.DiskTemplate = s.draft.path("template")
		defer os.Remove(origin.DiskTemplate)
		err = s.writeDisk(ctx, origin.DiskTemplate)
	}
	if err != nil {
		return err
	}
	if origin.Machine = s.machine; origin.Memory == nil {
		s.Report("booting")
	}
	if s.vm, err = s.builder.Launcher.Start(ctx, s.Reservation, vm.UseOf(s.machine, cgroup.Limits{}), origin); err != nil {
		return err
	}
	s.Started(s.vm)
	if err := s.vm.Open(ctx, parentIdentity, s.Egress); err != nil || s.Booted == nil || s.continuesChain() {
		return err
	}
	return s.Booted(ctx, s.vm.Guest)
}

func (s *Session) writeDisk(ctx context.Context, path string) error {
	if s.head == nil {
		return image.FormatDisk(ctx, path, s.machine.DiskMiB)
	}
	c, disk := s.builder.Catalog, s.head
	if !disk.DiskSynced {
		var err error
		if disk, err = (Disks{c, s.builder.Launcher}).RecoverFiles(ctx, s.Reservation, disk, cgroup.Limits{}); err != nil {
			return err
		}
		defer c.Release(ctx, disk.Ref())
	}
	if !disk.DiskSynced {
		s.Warn(s.head.Name() + ": " + DiskBehind)
	}
	chain, err := c.openChain(ctx, disk.Layers)
	if err != nil {
		return err
	}
	if err := chain.Flatten(layer.Disk, path); err != nil {
		return err
	}
	return os.Truncate(path, s.machine.DiskMiB<<20) // the agent grows the file system to fit
}

// workAndSave fills the draft with the result, and returns the start of its manifest.
func (s *Session) workAndSave(ctx context.Context, d *draft, step Step) (manifest Manifest, capture *vm.Capture, err error) {
	if err := s.run(ctx, step); err != nil {
		return manifest, nil, err
	}
	if err := step.Work(ctx, s.vm.Guest); err != nil {
		return manifest, nil, err
	}
	if err := s.vm.Guest.Sync(ctx); err != nil {
		return manifest, nil, err
	}
	if manifest, err = s.nextManifest(); err != nil {
		return manifest, nil, err
	}
	beneath, err := s.builder.Catalog.openChain(ctx, manifest.Layers)
	if err != nil {
		return manifest, nil, err
	}
	if step.DiskOnly {
		manifest.ImageLayers++
		capture, err = s.captureDisk(ctx, d)
	} else {
		last := d == s.draft
		if last {
			time.Sleep(settleTime)
		}
		capture, err = s.vm.Capture(ctx, vm.CaptureOptions{State: d.path(stateFile), Dir: d.layerDir(), Hold: last})
	}
	if err == nil {
		err = finishLayer(ctx, capture, beneath)
	}
	if err != nil {
		return manifest, nil, err
	}
	id, err := d.addLayer(ctx, d.layerDir())
	manifest.Layers = append(manifest.Layers, id)
	return manifest, capture, err
}

// finishLayer leaves out the blocks that were written and not changed. Each boot replays the
// journal of the layer beneath, and every image on that layer would store the replay again.
func finishLayer(ctx context.Context, capture *vm.Capture, beneath layer.Chain) error {
	top, err := capture.Finish(ctx, beneath)
	if err != nil {
		return err
	}
	changed, err := layer.DropUnchanged(top.Path(layer.Disk), top.Parts[layer.Disk].Extents, beneath.Pieces(layer.Disk))
	if err == nil {
		_, err = layer.Finish(top.Dir, top.Parts[layer.Memory].Extents, changed)
	}
	return err
}

func (s *Session) nextManifest() (Manifest, error) {
	c, manifest := s.builder.Catalog, Manifest{}
	if s.continuesChain() {
		// Taken anew, since compaction may have shortened its chain.
		head, err := c.AcquireID(s.head.ID)
		if err != nil {
			return manifest, err
		}
		s.advance(head)
		manifest = c.childOf(head)
	}
	manifest.AgentProtocol, manifest.AgentRevision = wire.Version, agentRevision
	if s.head != nil && !s.onImageLayer() && (!s.remaking || !c.CanUpgradeAgent(s.head)) {
		manifest.AgentProtocol, manifest.AgentRevision = s.head.AgentProtocol, s.head.AgentRevision
	}
	manifest.Machine, manifest.Hypervisor, manifest.LastStep = s.machine, platformOf(c.Backends), s.LastStep()
	manifest.HostKernel, manifest.DiskSynced, manifest.Remakeable = host.KernelRelease(), true, false
	return manifest, nil
}

func (s *Session) captureDisk(ctx context.Context, d *draft) (*vm.Capture, error) {
	if err := os.WriteFile(d.path(stateFile), nil, 0o600); err != nil {
		return nil, err
	}
	if err := s.vm.Pause(ctx); err != nil {
		return nil, err
	}
	capture, err := s.builder.Launcher.CaptureDisk(ctx, s.vm.ID, s.machine, d.layerDir())
	return capture, errors.Join(err, s.vm.Resume(ctx))
}
