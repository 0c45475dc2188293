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

func (s *session) onDiskAlone() bool { return s.head != nil && len(s.head.MemoryLayers()) == 0 }

// run leaves the session with a VM that is at its head.
func (s *session) run(ctx context.Context, diskOnly bool) (err error) {
	// The guest that unpacked an image has its memory full of it, and was booted without it.
	if s.onDiskAlone() && !diskOnly {
		err = s.stop(ctx)
	}
	if err != nil || s.vm != nil {
		return err
	}
	origin := vm.Origin{}
	if s.head == nil {
		origin.DiskTemplate = s.draft.Path("template")
		defer os.Remove(origin.DiskTemplate)
		err = image.FormatDisk(ctx, origin.DiskTemplate, s.machine.DiskMiB)
	} else if err = s.dropUnusableMemory(ctx, diskOnly); err == nil {
		origin, err = s.catalog.Origin(ctx, s.head, s.onDiskAlone(), 1)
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
	if err := s.vm.Open(ctx, parentIdentity, s.egress); err != nil || origin.Memory != nil {
		return err
	}
	if err := s.installModules(ctx); err != nil || s.booted == nil {
		return err
	}
	return s.booted(ctx, s.vm.Guest)
}

// dropUnusableMemory moves the head to the disk alone of a snapshot whose memory does not fit the machine or the step.
func (s *session) dropUnusableMemory(ctx context.Context, diskOnly bool) error {
	c, head := s.catalog, s.head
	if s.onDiskAlone() && head.StepKey != "" || (head.Machine == s.machine && !s.remaking && !diskOnly) {
		return nil
	}
	flushed, err := snapshot.Disks{Catalog: c, Launcher: s.launcher}.ToBoot(ctx, s.reservation, head, head.Machine, cgroup.Limits{})
	if err != nil {
		return err
	}
	defer c.Release(ctx, flushed.Ref())
	if !flushed.DiskSynced {
		s.warn(head.Name() + ": " + snapshot.DiskBehind)
	}
	disk, err := c.DiskOf(ctx, flushed, s.machine)
	if err == nil {
		s.advance(disk)
	}
	return err
}

// workAndSave fills the draft with the result, and returns the start of its manifest.
func (s *session) workAndSave(ctx context.Context, d *snapshot.Draft, step cachedStep) (manifest snapshot.Manifest, capture *vm.Capture, err error) {
	if err := s.run(ctx, step.diskOnly); err != nil {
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
	beneath, err := s.catalog.OpenChain(ctx, &manifest)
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
	if s.head != nil {
		// Acquired anew, since compaction may have shortened its chain.
		head, err := c.AcquireID(s.head.ID)
		if err != nil {
			return manifest, err
		}
		s.advance(head)
		manifest = c.ChildOf(head)
	}
	if manifest.AgentProtocol, manifest.AgentRevision = wire.Version, snapshot.AgentRevision; s.agentOf != nil {
		manifest.AgentProtocol, manifest.AgentRevision = s.agentOf.AgentProtocol, s.agentOf.AgentRevision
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
