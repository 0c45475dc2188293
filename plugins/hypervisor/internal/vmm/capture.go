package vmm

import (
	"context"
	"os"

	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
)

// Capture is the part of one that needs the guest paused.
type Capture func(context.Context) ([]layer.Extent, error)

// prepared is a capture that waits for its pause.
type prepared struct {
	request *hypervisor.CaptureRequest
	capture Capture
}

func (s *server) prepare(ctx context.Context, v *VMM, request *hypervisor.CaptureRequest) (err error) {
	if v.Unwritten = nil; proto.Equal(v.prepared.request, request) {
		return nil
	}
	v.prepared = prepared{}
	capture, err := s.driver.PrepareCapture(ctx, v, request)
	if err == nil {
		v.prepared = prepared{request, capture}
	}
	return err
}

func (s *server) PrepareCapture(ctx context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	return s.control(ctx, request.GetId(), func(ctx context.Context, v *VMM) error { return s.prepare(ctx, v, request) })
}

func (s *server) Capture(ctx context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Captured, error) {
	var extents []layer.Extent
	_, err := s.control(ctx, request.GetId(), func(ctx context.Context, v *VMM) (err error) {
		if err = s.prepare(ctx, v, request); err == nil {
			extents, err = v.prepared.capture(ctx)
		}
		if v.prepared = (prepared{}); err != nil {
			_ = v.reclaim(request) // or the jail would keep the space of files that core deletes
		}
		return err
	})
	return &hypervisor.Captured{Extents: memory.EncodeExtents(extents)}, err
}

func (s *server) FinishCapture(_ context.Context, request *hypervisor.CaptureRequest) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, s.with(request.GetId(), func(v *VMM) error {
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
