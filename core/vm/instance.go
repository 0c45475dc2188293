// Package vm sequences the four plugins into one VM: a VMM with its
// memory, disk and link. Plugins know only instances; a sandbox points at one.
package vm

import (
	"context"
	"errors"
	"time"

	"google.golang.org/grpc"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/plugin"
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

	launcher *Launcher
	ended    context.Context
	end      context.CancelCauseFunc
	link     link

	// disk is the file that the VMM writes to. It is not known of one that was adopted.
	disk string

	// These belong to whoever pauses and captures it.
	tracking   tracking
	reconnect  func()
	stoppedAt  time.Time
	stoppedFor time.Duration
	clockLag   time.Duration
	// layout is nil until the guest has answered, and empty if it cannot say.
	layout *wire.Layout
}

// attach connects to a VM that runs, and watches for its end.
func (l *Launcher) attach(vm *hypervisor.VM, restored bool) *Instance {
	client := l.backends.ConnectGuest(vm)
	inst := &Instance{ID: vm.GetId(), Pid: int(vm.GetPid()), Guest: client, launcher: l}
	inst.ended, inst.end = context.WithCancelCause(context.Background())
	backends := l.backends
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
		ended, err := wait(inst.ended, request, plugin.Unhurried())
		switch {
		case inst.HasEnded():
		case err == nil:
			inst.die(ended.GetReason())
		case errors.Is(err, errdefs.NotFound):
			inst.die(err.Error())
		case errors.Is(err, errdefs.Unsupported): // it has nothing that can fail
			return
		default: // the plugin is away, which says nothing of the VMM
			_ = ctxutil.Sleep(inst.ended, rewatchDelay)
		}
	}
}

func (inst *Instance) die(reason string) {
	reason = inst.launcher.BlameLimit(inst.ID, errors.New(reason)).Error()
	inst.Detach(errdefs.Conflict.Errorf("%w", &Death{reason}))
}

// HasEnded reports whether the VM has died, or was detached.
func (inst *Instance) HasEnded() bool { return inst.ended.Err() != nil }

// Death is nil unless the VM has ended by itself, before Detach.
func (inst *Instance) Death() *Death {
	death, _ := errors.AsType[*Death](context.Cause(inst.ended))
	return death
}

// OnDeath calls report, in a goroutine of its own, if the VM ends before Detach.
func (inst *Instance) OnDeath(report func()) {
	context.AfterFunc(inst.ended, func() {
		if inst.Death() != nil {
			report()
		}
	})
}

// Detach lets go of the VM, which runs on. Calls to its guest fail with cause.
func (inst *Instance) Detach(cause error) {
	inst.end(cause)
	inst.Guest.Close(context.Cause(inst.ended))
}

// Abandon is Detach for whoever pauses and captures the VM, and may have left it stopped.
func (inst *Instance) Abandon(cause error) {
	inst.Detach(cause)
	inst.releaseCalls()
}

// Destroy ends the VM and removes all that it had.
func (inst *Instance) Destroy(ctx context.Context, cause error) error {
	inst.Abandon(cause)
	return inst.launcher.Remove(ctx, inst.ID, nil)
}

// Discard is Destroy for a caller whose result does not depend on it. A failure is logged and retried.
func (inst *Instance) Discard(ctx context.Context, why string) {
	_ = inst.Destroy(ctx, errors.New(why))
}
