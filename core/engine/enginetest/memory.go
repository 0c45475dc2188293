package enginetest

import (
	"context"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/memory"
)

// sourceKind is the one that can fail, and that reads the layers for as long as its VMM runs.
const sourceKind = memory.SourceKind_SOURCE_KIND_FAULT_HANDLER

type source struct {
	pieces []layer.Piece
	lost   string
}

// LoseMemory is the death of what serves a restored VM's pages.
func (vm *VM) LoseMemory(reason string) {
	vm.host.change(func() { vm.host.sources[vm.ID].lost = reason })
}

type fakeMemory struct {
	memory.UnimplementedMemoryServer
	*Host
}

func (f fakeMemory) Prepare(_ context.Context, request *memory.PrepareRequest) (*memory.Source, error) {
	if f.sources[request.GetId()] == nil {
		f.sources[request.GetId()] = &source{pieces: memory.DecodePieces(request.GetView().GetPieces())}
	}
	return &memory.Source{Kind: sourceKind, Path: request.GetId()}, nil
}

func (f fakeMemory) Wait(ctx context.Context, instance *memory.Instance) (*memory.Lost, error) {
	s := f.sources[instance.GetId()]
	if s == nil {
		return nil, errdefs.NotFound.Errorf("%s has no memory source", instance.GetId())
	}
	err := f.await(ctx, func() bool { return s.lost != "" })
	return &memory.Lost{Reason: s.lost}, err
}

func (f fakeMemory) Release(_ context.Context, instance *memory.Instance) (*memory.Released, error) {
	if f.vms[instance.GetId()].alive() {
		return nil, f.breach("the memory of %s was released before its VMM ended", instance.GetId())
	}
	delete(f.sources, instance.GetId())
	return &memory.Released{}, nil
}

func (f fakeMemory) List(context.Context, *memory.ListRequest) (*memory.Instances, error) {
	return &memory.Instances{Ids: slices.Sorted(maps.Keys(f.sources))}, nil
}
