package build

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
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// settleTime lets the guest's kernel finish the work that it has put off, or every child would do it.
const settleTime = 500 * time.Millisecond

var parentIdentity = guest.Identity{Hostname: "forkd", Reseed: true}

func (s *session) stop(ctx context.Context) error {
	vm := s.vm
	if s.vm = nil; vm == nil {
		return nil
	}
	return vm.Destroy(ctx, errors.New("the build has ended"))
}

func (s *session) onImageLayer() bool { return s.head != nil && len(s.head.MemoryLayers()) == 0 }

// continuesChain is false where the disk is blank, or is copied from a snapshot whose machine has another shape or that is being remade.
func (s *session) continuesChain() bool {
	return s.onImageLayer() || (s.head != nil && s.head.Machine == s.machine && !s.remaking)
}

// run leaves the session with a VM that is at its head.
func (s *session) run(ctx context.Context, step cachedStep) (err error) {
	// The guest that unpacked an image has its memory full of it, and was booted without it.
	if s.onImageLayer() && !step.diskOnly {
		err = s.stop(ctx)
	}
	if err != nil || s.vm != nil {
		return err
	}
	c, origin := s.catalog, vm.Origin{}
	if s.continuesChain() {
		origin, err = c.Origin(ctx, s.head, s.onImageLayer(), 1)
	} else {
		origin.DiskTemplate = s.draft.Path("template")
		defer os.Remove(origin.DiskTemplate)
		err = s.writeDisk(ctx, origin.DiskTemplate)
	}
	if err != nil {
		return err
	}
	if origin.Machine = s.machine; origin.Memory == nil {
		s.log.Line("booting")
	}
	if s.vm, err = s.launcher.Start(ctx, s.reservation, vm.UseOf(s.machine, cgroup.Limits{}), origin); err != nil {
		return err
	}
	s.metered.Store(s.vm)
	if err := s.vm.Open(ctx, parentIdentity, s.egress); err != nil || s.booted == nil || s.continuesChain() {
		return err
	}
	return s.booted(ctx, s.vm.Guest)
}

func (s *session) writeDisk(ctx context.Context, path string) error {
	if s.head == nil {
		return image.FormatDisk(ctx, path, s.machine.DiskMiB)
	}
	c, disk := s.catalog, s.head
	if !disk.DiskSynced {
		var err error
		if disk, err = (snapshot.Disks{Catalog: c, Launcher: s.launcher}).RecoverFiles(ctx, s.reservation, disk, cgroup.Limits{}); err != nil {
			return err
		}
		defer c.Release(ctx, disk.Ref())
	}
	if !disk.DiskSynced {
		s.warn(s.head.Name() + ": " + snapshot.DiskBehind)
	}
	chain, err := c.OpenChain(ctx, disk.Layers)
	if err != nil {
		return err
	}
	if err := chain.Flatten(layer.Disk, path); err != nil {
		return err
	}
	return os.Truncate(path, s.machine.DiskMiB<<20) // the agent grows the file system to fit
}

// workAndSave fills the draft with the result, and returns the start of its manifest.
func (s *session) workAndSave(ctx context.Context, d *snapshot.Draft, step cachedStep) (manifest snapshot.Manifest, capture *vm.Capture, err error) {
	if err := s.run(ctx, step); err != nil {
		return manifest, nil, err
	}
	if err := step.work(ctx, s.vm.Guest); err != nil {
		return manifest, nil, err
	}
	if err := s.vm.Guest.Sync(ctx); err != nil {
		return manifest, nil, err
	}
	if manifest, err = s.nextManifest(); err != nil {
		return manifest, nil, err
	}
	beneath, err := s.catalog.OpenChain(ctx, manifest.Layers)
	if err != nil {
		return manifest, nil, err
	}
	if step.diskOnly {
		manifest.ImageLayers++
		capture, err = s.captureDisk(ctx, d)
	} else {
		last := d == s.draft
		if last {
			time.Sleep(settleTime)
		}
		capture, err = s.vm.Capture(ctx, vm.CaptureOptions{State: d.StatePath(), Dir: d.LayerDir(), Hold: last})
	}
	if err == nil {
		err = finishLayer(ctx, capture, beneath)
	}
	if err != nil {
		return manifest, nil, err
	}
	id, err := d.AddLayer(ctx, d.LayerDir())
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

func (s *session) nextManifest() (snapshot.Manifest, error) {
	c, manifest := s.catalog, snapshot.Manifest{}
	if s.continuesChain() {
		// Acquired anew, since compaction may have shortened its chain.
		head, err := c.AcquireID(s.head.ID)
		if err != nil {
			return manifest, err
		}
		s.advance(head)
		manifest = c.ChildOf(head)
	}
	manifest.AgentProtocol, manifest.AgentRevision = wire.Version, snapshot.AgentRevision
	if s.head != nil && !s.onImageLayer() && (!s.remaking || !c.CanUpgradeAgent(s.head)) {
		manifest.AgentProtocol, manifest.AgentRevision = s.head.AgentProtocol, s.head.AgentRevision
	}
	if s.head != nil && s.head.StepKey != "" {
		manifest.LastStep = s.head.ID
	}
	manifest.Machine, manifest.Hypervisor = s.machine, c.Platform()
	manifest.HostKernel, manifest.DiskSynced, manifest.Remakeable = host.KernelRelease(), true, false
	return manifest, nil
}

func (s *session) captureDisk(ctx context.Context, d *snapshot.Draft) (*vm.Capture, error) {
	if err := os.WriteFile(d.StatePath(), nil, 0o600); err != nil {
		return nil, err
	}
	if err := s.vm.Pause(ctx); err != nil {
		return nil, err
	}
	capture, err := s.launcher.CaptureDisk(ctx, s.vm.ID, s.machine, d.LayerDir())
	return capture, errors.Join(err, s.vm.Resume(ctx))
}
