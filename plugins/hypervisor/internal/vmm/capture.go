package vmm

import (
	"context"
	"os"
	"sync"

	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
)

// Capture is the part of one that needs the guest paused.
type Capture func(context.Context) (Listing, error)

// Listing says what a capture has written. The guest may run again by then.
type Listing func() ([]layer.Extent, error)

// Listed is for extents that are known already.
func Listed(extents ...layer.Extent) Listing {
	return func() ([]layer.Extent, error) { return extents, nil }
}

// prepared is a capture from its preparation to its finish.
type prepared struct {
	request *hypervisor.CaptureRequest
	capture Capture
	// outcome is set once it has been taken. A second diff would lack the pages of the first.
	outcome Listing
}

func (s *server) prepare(ctx context.Context, v *VMM, request *hypervisor.CaptureRequest) (err error) {
	if proto.Equal(v.prepared.request, request) {
		return nil
	}
	v.prepared, v.Unwritten = prepared{}, nil
	capture, err := s.driver.PrepareCapture(ctx, v, request)
	if err == nil {
		v.prepared = prepared{request: request, capture: capture}
	}
	return err
}

func (v *VMM) takePrepared(ctx context.Context) {
	if v.prepared.outcome != nil {
		return
	}
	request := v.prepared.request
	list, err := v.prepared.capture(ctx)
	v.MayHaveForgotten = v.MayHaveForgotten && err != nil
	v.prepared.outcome = sync.OnceValues(func() (extents []layer.Extent, _ error) {
		if err == nil {
			extents, err = list()
		}
		if err != nil {
			_ = v.reclaim(request) // or the jail would keep the space of files that core deletes
		}
		return extents, err
	})
	if err != nil { // core may never ask
		_, _ = v.prepared.outcome()
	}
}

func (s *server) PrepareCapture(ctx context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	return s.control(ctx, request.GetId(), func(ctx context.Context, v *VMM) error { return s.prepare(ctx, v, request) })
}

// PauseAndCapture keeps the VMM's lock past its answer.
func (s *server) PauseAndCapture(call context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(call))
	detach := context.AfterFunc(call, cancel)
	paused := make(chan error, 2)
	go func() {
		defer cancel()
		_, err := s.control(ctx, request.GetId(), func(ctx context.Context, v *VMM) error {
			s.capturing.Put(v.id, cancel)
			defer func() { s.capturing.Take(v.id) }()
			if err := s.prepare(ctx, v, request); err != nil {
				return err
			} else if err := s.driver.Pause(ctx, v); err != nil {
				return err
			}
			detach()
			paused <- nil
			v.takePrepared(ctx)
			return nil
		})
		paused <- err
	}()
	return &hypervisor.Done{}, <-paused
}

func (s *server) Capture(ctx context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Captured, error) {
	var extents []layer.Extent
	_, err := s.control(ctx, request.GetId(), func(ctx context.Context, v *VMM) (err error) {
		if err := s.prepare(ctx, v, request); err != nil {
			return err
		}
		v.takePrepared(ctx)
		if extents, err = v.prepared.outcome(); err != nil {
			v.prepared = prepared{}
		}
		return err
	})
	return &hypervisor.Captured{Extents: memory.EncodeExtents(extents)}, err
}

func (s *server) FinishCapture(_ context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, s.with(request.GetId(), func(v *VMM) error {
		v.prepared = prepared{}
		if err := v.reclaim(request); err != nil {
			return err
		}
		if write := v.Unwritten; write != nil {
			v.Unwritten = nil
			// Under another name, so that the plugin's death cannot leave half of it for whole.
			partial := request.GetMemory() + ".partial"
			if err := write(partial); err != nil {
				return err
			}
			return os.Rename(partial, request.GetMemory())
		}
		if !fsutil.Exists(request.GetMemory()) {
			return errdefs.NotFound.Errorf("the capture of instance %s was lost before it was written", request.GetId())
		}
		return nil
	})
}
