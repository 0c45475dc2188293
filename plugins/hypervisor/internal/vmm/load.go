package vmm

import (
	"context"
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

// LoadPreparer is a Driver whose VMM cannot start empty. PrepareLoad starts it Suspended, and returns the rest of the load.
type LoadPreparer interface {
	PrepareLoad(*VMM, *hypervisor.LoadRequest) (finish func(context.Context) error, err error)
}

// preparedLoad is that of a suspended VMM.
type preparedLoad struct {
	request *hypervisor.LoadRequest
	finish  func(context.Context) error
}

func (s *server) checkSource(request *hypervisor.LoadRequest) error {
	info, err := s.probe()
	if source := request.GetSource(); err == nil && (!slices.Contains(info.GetSourceKinds(), source.GetKind()) || (len(source.GetPatches()) > 0 && !info.GetPatches())) {
		return errdefs.Unsupported.Errorf("this hypervisor cannot load from such a source (%s, %d patches)", source.GetKind(), len(source.GetPatches()))
	}
	return err
}

// linkFor first ends a VMM that was started for another load.
func (s *server) linkFor(ctx context.Context, v *VMM, request *hypervisor.LoadRequest) error {
	if err := s.relaunchIfUnfit(ctx, v); err != nil {
		return err
	}
	return v.link(request.GetMachine(), map[string]string{StateFile: request.GetState(), MemoryFile: request.GetSource().GetPath()})
}

func (s *server) PrepareLoad(ctx context.Context, request *hypervisor.LoadRequest) (*hypervisor.Done, error) {
	preparer, can := s.driver.(LoadPreparer)
	if err := s.checkSource(request); err != nil || !can {
		return &hypervisor.Done{}, err
	}
	return &hypervisor.Done{}, s.with(request.GetId(), func(v *VMM) error {
		if v.MemoryBytes != 0 || proto.Equal(v.preparedLoad.request, request) {
			return nil
		}
		return v.startOnce(func() error {
			if err := s.linkFor(ctx, v, request); err != nil {
				return err
			}
			finish, err := preparer.PrepareLoad(v, request)
			if err == nil {
				v.preparedLoad = preparedLoad{request, finish}
			}
			return v.explain(err)
		})
	})
}

func (s *server) Load(ctx context.Context, request *hypervisor.LoadRequest) (*hypervisor.VM, error) {
	if err := s.checkSource(request); err != nil {
		return nil, err
	}
	return s.begin(request.GetId(), request.GetMachine(), func(v *VMM) error {
		if ready := v.preparedLoad; proto.Equal(ready.request, request) {
			v.preparedLoad, v.Suspended = preparedLoad{}, false
			v.process.signal(unix.SIGCONT)
			return v.explain(ready.finish(ctx))
		}
		if err := s.linkFor(ctx, v, request); err != nil {
			return err
		}
		return v.explain(s.driver.Load(ctx, v, request))
	})
}

// relaunchIfUnfit replaces a VMM without a guest that is suspended, or whose trap has gone with the last run of the plugin.
func (s *server) relaunchIfUnfit(ctx context.Context, v *VMM) error {
	if !v.Suspended && (!v.Trapped || v.trap != nil) {
		return nil
	}
	errs := []error{v.process.kill(ctx), os.RemoveAll(v.Socket(ControlSocket)), os.RemoveAll(v.Socket(ChannelSocket))}
	for _, name := range []string{StateFile, MemoryFile, ImageFile, DiskFile} {
		errs = append(errs, os.RemoveAll(v.Path(name)))
	}
	if err := errors.Join(errs...); err != nil {
		return err
	}
	v.Process, v.process, v.Suspended, v.preparedLoad = identity{}, nil, false, preparedLoad{}
	if err := v.save(); err != nil {
		return err
	}
	return s.driver.Launch(ctx, v)
}
