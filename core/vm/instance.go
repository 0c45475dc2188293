// Package vm sequences the four plugins into one VM: a VMM with its
// memory, disk and link. Plugins know only instances; a sandbox points at one.
package vm

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/storage"
)

const rewatchDelay = time.Second

// Instance is a running VM.
type Instance struct {
	ID    string
	Pid   int
	Guest *guest.Client
	// FoundPaused means that the last daemon died while it had the guest stopped.
	FoundPaused bool

	runner *Runner
	ended  context.Context
	end    context.CancelCauseFunc
	link   link

	// disk is the file that the VMM writes to. It is not known of one that was adopted.
	disk string

	// These belong to whoever pauses and captures it.
	tracking   tracking
	reconnect  func()
	stoppedAt  time.Time
	stoppedFor time.Duration
	clockLag   time.Duration
}

// attach connects to a VM that runs, and watches for its end.
func (r *Runner) attach(vm *hypervisor.VM, restored bool) *Instance {
	client := r.backends.ConnectGuest(vm)
	inst := &Instance{ID: vm.GetId(), Pid: int(vm.GetPid()), Guest: client, runner: r}
	inst.ended, inst.end = context.WithCancelCause(context.Background())
	backends := r.backends
	go watch(inst, backends.Hypervisor.Client.Wait, &hypervisor.Instance{Id: inst.ID})
	go watch(inst, backends.Storage.Client.Wait, &storage.Instance{Id: inst.ID})
	if backends.Memory.Info.GetSourceKind() != memory.SourceKind_SOURCE_KIND_FILE && restored {
		go watch(inst, backends.Memory.Client.Wait, &memory.Instance{Id: inst.ID})
	}
	return inst
}

// Death is the cause of an instance's end when its VMM, or what serves it, ended by itself.
type Death struct{ Reason string }

func (d *Death) Error() string { return d.Reason }

// watch ends the instance when a backend's Wait answers.
func watch[Request any, Reply interface{ GetReason() string }](inst *Instance, wait func(context.Context, Request, ...grpc.CallOption) (Reply, error), request Request) {
	for inst.ended.Err() == nil {
		ended, err := wait(inst.ended, request)
		switch {
		case err == nil:
			inst.Detach(errdefs.Conflict.Errorf("%w", &Death{ended.GetReason()}))
		case errors.Is(err, errdefs.NotFound):
			inst.Detach(errdefs.Conflict.Errorf("%w", &Death{err.Error()}))
		case errors.Is(err, errdefs.Unsupported): // it has nothing that can fail
			return
		default: // the plugin is away, which says nothing of the VMM
			select {
			case <-time.After(rewatchDelay):
			case <-inst.ended.Done():
			}
		}
	}
}

// OnDeath calls report, in a goroutine of its own, if the VMM ends before Detach.
func (inst *Instance) OnDeath(report func(reason string)) {
	context.AfterFunc(inst.ended, func() {
		if death, ok := errors.AsType[*Death](context.Cause(inst.ended)); ok {
			report(death.Reason)
		}
	})
}

// Detach lets go of the VM, which runs on. Calls to its guest fail with cause.
func (inst *Instance) Detach(cause error) {
	inst.end(cause)
	inst.Guest.Close(context.Cause(inst.ended))
}

// Destroy ends the VM and removes all that it had.
func (inst *Instance) Destroy(ctx context.Context, cause error) error {
	inst.Detach(cause)
	inst.releaseCalls()
	return inst.runner.Remove(ctx, inst.ID)
}
