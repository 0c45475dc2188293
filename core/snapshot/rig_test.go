package snapshot

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/core/plugin/storage"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/backend"
)

const page, machineBytes = 4096, 1 << 20

// rig is a catalog on the built program's real backends, but for a VMM that runs no guest.
type rig struct {
	catalog   *Catalog
	instances *vm.Launcher
	vmm       *fakeVMM
}

func newRig(t *testing.T, storageBackend string, seed uint64) *rig {
	testenv.RequireVMs(t) // for the built program
	dir := t.TempDir()
	// The two ways of VMMs: a list of changes that a capture resets, or one that counts from the load and takes patches.
	vmm := &fakeVMM{cumulative: seed%2 == 1, vms: map[string]*fakeVM{}}
	set := &backend.Set{}
	set.Hypervisor.Client, set.Hypervisor.Info = vmm, &hypervisor.Info{Patches: vmm.cumulative}
	set.Memory.Client, set.Memory.Info = startPlugin(t, memory.Kind, "mmap", dir), &memory.Info{NeedsFile: true, SourceKind: memory.SourceKind_SOURCE_KIND_FILE}
	set.Network.Client = startPlugin(t, network.Kind, "none", dir)
	set.Storage.Client = startPlugin(t, storage.Kind, storageBackend, dir)
	if _, err := set.Storage.Client.Probe(t.Context(), &storage.ProbeRequest{}); errors.Is(err, errdefs.Unsupported) && os.Geteuid() != 0 {
		t.Skip("SKIPPING: ", err)
	}
	images, err := image.Open(dir)
	require.NoError(t, err)
	reconciler := reconcile.New()
	t.Cleanup(reconciler.Close)
	catalog, err := Open(Options{Reconciler: reconciler, Dir: filepath.Join(dir, "snapshots"), Backends: set, Images: images, CompactDepth: 3, PatchBytes: 16 * page})
	require.NoError(t, err)
	t.Cleanup(catalog.Close)
	controller := admission.NewController(admission.Options{Memory: admission.Memory{Private: func(int) int64 { return 0 }}})
	return &rig{catalog, vm.NewLauncher(set, images, filepath.Join(dir, "instances"), controller, reconciler), vmm}
}

func startPlugin[Server, Client any](t *testing.T, kind plugin.Kind[Server, Client], name, dir string) Client {
	client, process, err := kind.Start(plugin.Spec{Name: name, Command: []string{testenv.Program("forkd"), "plugin", kind.Name, name}, DataDir: dir})
	require.NoError(t, err)
	t.Cleanup(process.Close)
	return client
}

func readMemory(file string, patches []layer.Piece) (data []byte, err error) {
	if data = make([]byte, machineBytes); file != "" {
		if data, err = os.ReadFile(file); err != nil {
			return nil, err
		}
	}
	reader, err := layer.NewReader(patches)
	if err != nil {
		return nil, err
	}
	defer reader.Close()
	for _, patch := range patches {
		if _, err := reader.ReadAt(data[patch.Offset:patch.End()], patch.Offset); err != nil {
			return nil, err
		}
	}
	return data, nil
}

type fakeVM struct {
	memory []byte
	dirty  []layer.Extent
	disk   string
}

func (vm *fakeVM) write(extent layer.Extent, from []byte) {
	copy(vm.memory[extent.Offset:extent.End()], from[extent.Offset:])
	vm.dirty = layer.Union(vm.dirty, []layer.Extent{extent})
}

type fakeVMM struct {
	hypervisor.HypervisorClient
	cumulative bool

	mu  sync.Mutex
	vms map[string]*fakeVM
}

func (f *fakeVMM) get(id string) *fakeVM {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.vms[id]
}

func (f *fakeVMM) Load(_ context.Context, request *hypervisor.LoadRequest, _ ...grpc.CallOption) (*hypervisor.VM, error) {
	patches := memory.DecodePieces(request.GetSource().GetPatches())
	data, err := readMemory(request.GetSource().GetPath(), patches)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.vms[request.GetId()] = &fakeVM{memory: data, dirty: layer.Extents(patches), disk: request.GetMachine().GetDisk()}
	return &hypervisor.VM{Id: request.GetId(), Running: true}, err
}

func (f *fakeVMM) Capture(_ context.Context, request *hypervisor.CaptureRequest, _ ...grpc.CallOption) (*hypervisor.Captured, error) {
	vm := f.get(request.GetId())
	extents := vm.dirty
	if request.GetFull() { // it may leave out zeros
		extents = nil
		for offset := int64(0); offset < machineBytes; offset += page {
			if vm.memory[offset] != 0 {
				extents = layer.Append(extents, layer.Extent{Offset: offset, Length: page})
			}
		}
	}
	if !f.cumulative {
		vm.dirty = nil
	}
	err := layer.Create(request.GetMemory(), machineBytes, func(file *os.File) (err error) {
		for _, extent := range extents {
			_, written := file.WriteAt(vm.memory[extent.Offset:extent.End()], extent.Offset)
			err = errors.Join(err, written)
		}
		return err
	})
	return &hypervisor.Captured{Extents: memory.EncodeExtents(extents)}, errors.Join(err, os.WriteFile(request.GetState(), nil, 0o600))
}

func (*fakeVMM) Wait(ctx context.Context, _ *hypervisor.Instance, _ ...grpc.CallOption) (*hypervisor.Ended, error) {
	<-ctx.Done()
	return nil, ctx.Err()
}

func (*fakeVMM) Launch(context.Context, *hypervisor.LaunchRequest, ...grpc.CallOption) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}

func (*fakeVMM) FinishCapture(context.Context, *hypervisor.CaptureRequest, ...grpc.CallOption) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}

func (*fakeVMM) PrepareCapture(context.Context, *hypervisor.CaptureRequest, ...grpc.CallOption) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}

func (*fakeVMM) Pause(context.Context, *hypervisor.Instance, ...grpc.CallOption) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}

func (*fakeVMM) Resume(context.Context, *hypervisor.Instance, ...grpc.CallOption) (*hypervisor.Resumed, error) {
	return &hypervisor.Resumed{}, nil
}

func (*fakeVMM) Stop(context.Context, *hypervisor.Instance, ...grpc.CallOption) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, nil
}
