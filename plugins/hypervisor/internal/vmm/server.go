// Package vmm is what the built-in hypervisors share: a VMM's directory, process
// and record, and the contract's rules on repeated calls and adoption.
package vmm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
)

// Driver speaks to one kind of VMM. Calls for one VMM never overlap, and its
// files are in its directory under their fixed names.
type Driver interface {
	// Probe is called once, before anything else.
	Probe() (*hypervisor.Info, error)
	// StateFormat asks the program, as it is on disk now, for what Probe has put in Info.
	StateFormat() (string, error)
	// Jail says what every jail of this VMM holds.
	Jail() jail.Contents
	Channel() hypervisor.ChannelKind
	Launch(context.Context, *VMM) error
	Boot(context.Context, *VMM, *hypervisor.BootRequest) error
	Load(context.Context, *VMM, *hypervisor.LoadRequest) error
	// Pause calls Stopping just before it stops the guest.
	Pause(context.Context, *VMM) error
	Paused(context.Context, *VMM) (bool, error)
	// PrepareCapture may be called while the guest runs.
	PrepareCapture(context.Context, *VMM, *hypervisor.CaptureRequest) (Capture, error)
	Resume(context.Context, *VMM) error
}

// statusTimeout keeps one VMM that hangs from holding up the adoption of the others.
const statusTimeout = 5 * time.Second

type server struct {
	hypervisor.UnimplementedHypervisorServer
	driver  Driver
	probe   func() (*hypervisor.Info, error)
	records string
	jails   jails
	program program
	// locks guard each VMM's fields.
	locks keyed.Locks
	vmms  keyed.Table[*VMM]
	// capturing ends a capture that no call waits for, and that holds its VMM's lock.
	capturing keyed.Table[context.CancelFunc]
}

// NewServer serves the hypervisor contract with a driver.
func NewServer(env plugin.Env, driver Driver) hypervisor.HypervisorServer {
	s := &server{driver: driver, records: env.StateDir}
	s.probe = sync.OnceValues(func() (*hypervisor.Info, error) {
		info, err := driver.Probe()
		if err == nil {
			_, info.PreparesLoads = driver.(LoadPreparer)
			info.CapturesWithPause = true
			s.jails.probe(env.StateDir, driver.Jail(), info)
			s.program.path, s.program.stateFormat = driver.Jail().Program, info.GetStateFormat()
			s.program.seen, err = os.Stat(s.program.path)
		}
		return info, err
	})
	return s
}

func (s *server) Probe(context.Context, *hypervisor.ProbeRequest) (*hypervisor.Info, error) {
	return s.probe()
}

// find adopts a VMM that an earlier run of the plugin started. The caller holds its lock.
func (s *server) find(id string) (*VMM, error) {
	if v := s.vmms.Get(id); v != nil {
		return v, nil
	}
	v := &VMM{id: id, jails: &s.jails, recordPath: filepath.Join(s.records, id), MayHaveForgotten: true}
	if !fsutil.Exists(v.recordPath) {
		return nil, errdefs.NotFound.Errorf("instance %s has no VMM", id)
	}
	// A record is damaged only by the host's crash, which its VMM did not survive.
	if v.load() {
		v.findUnrecorded()
		v.watch(false)
	}
	s.vmms.Put(id, v)
	return v, nil
}

// with runs one step on a VMM, under its lock.
func (s *server) with(id string, step func(*VMM) error) error {
	defer s.locks.Acquire(id)()
	v, err := s.find(id)
	if err != nil {
		return err
	}
	return step(v)
}

// control is with for a step that needs a live guest.
func (s *server) control(ctx context.Context, id string, step func(context.Context, *VMM) error) (*hypervisor.Done, error) {
	return &hypervisor.Done{}, s.with(id, func(v *VMM) error {
		if !s.describe(v).GetRunning() {
			return errdefs.Conflict.Errorf("instance %s has no running guest", id)
		}
		return v.explain(step(ctx, v))
	})
}

func (s *server) describe(v *VMM) *hypervisor.VM {
	if v.MemoryBytes == 0 || !v.process.alive() {
		return &hypervisor.VM{Id: v.id}
	}
	return &hypervisor.VM{Id: v.id, Running: true, Pid: int32(v.Pid()), Channel: v.Socket(ChannelSocket), ChannelKind: s.driver.Channel()}
}

func (s *server) Launch(ctx context.Context, request *hypervisor.LaunchRequest) (*hypervisor.Done, error) {
	info, err := s.probe()
	if err != nil {
		return nil, err
	}
	if err := s.program.checkSame(s.driver.StateFormat); err != nil {
		return nil, err
	}
	if kind := request.GetLink().GetKind(); !slices.Contains(info.GetLinkKinds(), kind) {
		return nil, errdefs.Unsupported.Errorf("this hypervisor cannot use a link of the kind %s", kind)
	}
	confinement, rates := request.GetConfinement(), request.GetRates()
	user := jail.User{UID: confinement.GetUid(), GID: confinement.GetGid(), MaxThreads: confinement.GetMaxThreads()}
	switch {
	case (user.UID == 0) != (user.GID == 0):
		return nil, errdefs.Invalid.Errorf("a jail needs both a uid and a gid")
	case user.UID != 0 && !info.GetConfines():
		return nil, errdefs.Unsupported.Errorf("this hypervisor cannot put a VMM in a jail: %s", info.GetConfinementNote())
	case rates.GetNetworkBytes() > 0 && !info.GetNetworkRates():
		return nil, errdefs.Unsupported.Errorf("this hypervisor cannot limit the rate of a NIC")
	}
	defer s.locks.Acquire(request.GetId())()
	if launched, err := s.find(request.GetId()); err == nil {
		return &hypervisor.Done{}, launched.checkStarted()
	}
	v := &VMM{id: request.GetId(), jails: &s.jails, recordPath: filepath.Join(s.records, request.GetId()), record: record{
		Dir: request.GetDir(), Link: request.GetLink(), Cgroups: confinement.GetCgroups(), User: user, Rates: rates,
	}}
	if err := v.explain(v.startOnce(func() error { return s.driver.Launch(ctx, v) })); err != nil {
		return nil, errors.Join(err, s.stop(context.WithoutCancel(ctx), v))
	}
	s.vmms.Put(v.id, v)
	return &hypervisor.Done{}, nil
}

// begin gives a launched VMM its guest, once.
func (s *server) begin(id string, machine *hypervisor.Machine, run func(*VMM) error) (vm *hypervisor.VM, err error) {
	err = s.with(id, func(v *VMM) error {
		if v.MemoryBytes == 0 {
			err := v.startOnce(func() error {
				err := run(v)
				if err == nil {
					v.MemoryBytes = machine.GetMemoryMib() << 20
				}
				return err
			})
			if err != nil {
				return err
			}
		}
		if vm = s.describe(v); !vm.GetRunning() {
			return errors.New(v.obituary())
		}
		return nil
	})
	return vm, err
}

func (s *server) Boot(ctx context.Context, request *hypervisor.BootRequest) (*hypervisor.VM, error) {
	if _, err := s.probe(); err != nil {
		return nil, err
	}
	return s.begin(request.GetId(), request.GetMachine(), func(v *VMM) error {
		if err := s.relaunchIfUnfit(ctx, v); err != nil {
			return err
		} else if err := v.link(request.GetMachine(), map[string]string{KernelFile: request.GetKernel(), InitramfsFile: request.GetInitramfs()}); err != nil {
			return err
		}
		return v.explain(s.driver.Boot(ctx, v, request))
	})
}

func (s *server) Pause(ctx context.Context, instance *hypervisor.Instance) (*hypervisor.Done, error) {
	return s.control(ctx, instance.GetId(), s.driver.Pause)
}

func (s *server) Resume(ctx context.Context, instance *hypervisor.Instance) (*hypervisor.Resumed, error) {
	resumed := &hypervisor.Resumed{}
	_, err := s.control(ctx, instance.GetId(), func(ctx context.Context, v *VMM) error {
		if err := s.driver.Resume(ctx, v); err != nil || v.stoppedAt.IsZero() {
			return err
		}
		resumed.StoppedMicros, v.stoppedAt = time.Since(v.stoppedAt).Microseconds(), time.Time{}
		return nil
	})
	return resumed, err
}

func (s *server) Wait(ctx context.Context, instance *hypervisor.Instance) (*hypervisor.Ended, error) {
	var watched VMM
	if err := s.with(instance.GetId(), func(v *VMM) error { watched = *v; return nil }); err != nil {
		return nil, err
	}
	if watched.process != nil {
		select {
		case <-watched.Ended():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return &hypervisor.Ended{Reason: watched.obituary()}, nil
}

func (s *server) Stop(ctx context.Context, instance *hypervisor.Instance) (*hypervisor.Done, error) {
	if cancel := s.capturing.Get(instance.GetId()); cancel != nil {
		cancel()
	}
	err := s.with(instance.GetId(), func(v *VMM) error { return s.stop(ctx, v) })
	if errors.Is(err, errdefs.NotFound) {
		err = nil
	}
	return &hypervisor.Done{}, err
}

func (s *server) stop(ctx context.Context, v *VMM) error {
	if err := v.process.kill(ctx); err != nil {
		return err
	}
	v.HangUp()
	v.trap.Close()
	v.closeRecord()
	s.vmms.Take(v.id)
	return os.RemoveAll(v.recordPath)
}

func (s *server) List(ctx context.Context, _ *hypervisor.ListRequest) (*hypervisor.VMs, error) {
	ids, err := plugin.IDsIn(s.records)
	list := &hypervisor.VMs{}
	for _, id := range ids {
		_ = s.with(id, func(v *VMM) error { // one that was stopped meanwhile is left out
			vm := s.describe(v)
			if list.Vms = append(list.Vms, vm); vm.GetRunning() {
				asking, cancel := context.WithTimeout(ctx, statusTimeout)
				defer cancel()
				vm.Paused, _ = s.driver.Paused(asking, v)
			}
			return nil
		})
	}
	return list, err
}
