package bench

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/plugins/hypervisor/bare"
)

// floor is VMMs that this process starts itself, on the daemon's own snapshot. Their
// directories and disks are made before the clock starts, and their guests are not renewed.
type floor struct {
	restore bare.Restore
	dir     string
	env     []string
	guests  []bare.Guest
	vms     []*bare.VM
	clients []*guest.Client
}

func (r *rig) manifestOf(ctx context.Context, tag string) (manifest snapshot.Manifest, err error) {
	info, err := r.SnapshotInfo(ctx, tag)
	if err == nil {
		err = fsutil.ReadJSON(filepath.Join(info.Dir, "manifest.json"), &manifest)
	}
	return manifest, err
}

// newFloor needs a snapshot of one layer. Close the floor even after an error.
func (r *rig) newFloor(ctx context.Context, tag string, count int, diffable bool) (*floor, error) {
	f := &floor{restore: r.restore, vms: make([]*bare.VM, count), clients: make([]*guest.Client, count)}
	manifest, manifestErr := r.manifestOf(ctx, tag)
	images, imagesErr := image.Open(r.data)
	if err := errors.Join(manifestErr, imagesErr); err != nil {
		return f, err
	}
	base, err := layer.Open(filepath.Join(r.data, "layers", manifest.Layers[0]))
	if err != nil {
		return f, err
	}
	f.env = manifest.Env
	if f.dir, err = os.MkdirTemp(r.dir, "floor-"); err != nil {
		return f, err
	}
	for i := range count {
		dir := filepath.Join(f.dir, fmt.Sprint(i))
		g := bare.Guest{
			Dir: dir, State: filepath.Join(r.data, "snapshots", manifest.ID, "vmstate"), Memory: base.Path(layer.Memory), Diffable: diffable,
			Machine: &hypervisor.Machine{
				Vcpus: int32(manifest.Machine.VCPUs), MemoryMib: manifest.Machine.MemoryMiB, Mac: vm.GuestMAC,
				Image: images.Path(manifest.Machine.Image), Disk: dir + ".disk",
			},
		}
		disk := g.Machine.GetDisk()
		if err := errors.Join(os.Mkdir(dir, 0o700), layer.Chain{base}.Flatten(layer.Disk, disk), fsutil.Sync(disk), g.Prepare()); err != nil {
			return f, err
		}
		f.guests = append(f.guests, g)
	}
	return f, nil
}

// start returns when each guest has computed its first result.
func (f *floor) start(ctx context.Context) error {
	return f.restoreAll(ctx, func(i int) error { return f.eval(ctx, i, firstResult) })
}

// greet returns when each guest's agent has answered.
func (f *floor) greet(ctx context.Context) error {
	return f.restoreAll(ctx, func(i int) error { return f.clients[i].AwaitBoot(ctx) })
}

func (f *floor) restoreAll(ctx context.Context, then func(i int) error) error {
	return inParallel(len(f.guests), func(i int) error {
		vm, err := f.restore(ctx, f.guests[i])
		if err != nil {
			return err
		}
		f.vms[i], f.clients[i] = vm, guest.Connect(vm.Channel, vm.Vsock)
		return then(i)
	})
}

func (f *floor) eval(ctx context.Context, i int, code string) error {
	output := guest.Capture{Limit: 1 << 10}
	exit, err := f.clients[i].Eval(ctx, guest.Code{Source: code, Env: f.env}, output.Sink())
	if err == nil && exit.GetCode() != 0 {
		err = fmt.Errorf("the guest's code failed: %s%s", exit.GetFailure(), output.Bytes(wire.Stream_STREAM_ERROR))
	}
	return err
}

func (f *floor) pids() (pids []int) {
	for _, vm := range f.vms {
		pids = append(pids, vm.Process.Process.Pid)
	}
	return pids
}

func (f *floor) stop() {
	for i, vm := range f.vms {
		if vm != nil {
			f.clients[i].Close(errors.New("the trial is over"))
			vm.Stop()
		}
	}
	clear(f.vms)
}

func (f *floor) close() {
	f.stop()
	_ = os.RemoveAll(f.dir)
}

// withFloor gives use guests that have answered.
func (r *rig) withFloor(ctx context.Context, tag string, count int, use func(*floor) error) error {
	f, err := r.newFloor(ctx, tag, count, true)
	defer f.close()
	if err == nil {
		err = f.start(ctx)
	}
	if err != nil {
		return err
	}
	return use(f)
}
