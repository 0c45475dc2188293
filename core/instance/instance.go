// Package instance sequences the four plugins into one VM: a VMM with its
// memory, disk and link. Plugins know only instances; a sandbox points at one.
package instance

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/network"
)

const rewatchDelay = time.Second

// Instance is a running VM.
type Instance struct {
	ID    string
	Pid   int
	Guest *guest.Client

	runner *Runner
	ended  context.Context
	end    context.CancelCauseFunc
}

// attach connects to a VM that runs, and watches for its end.
func (r *Runner) attach(vm *hypervisor.VM) *Instance {
	client := guest.Connect(vm.GetChannel(), vm.GetChannelKind() == hypervisor.ChannelKind_CHANNEL_KIND_VSOCK)
	inst := &Instance{ID: vm.GetId(), Pid: int(vm.GetPid()), Guest: client, runner: r}
	inst.ended, inst.end = context.WithCancelCause(context.Background())
	go inst.watch()
	return inst
}

// Death is the cause of an instance's end when its VMM ended by itself.
type Death struct{ Reason string }

func (d *Death) Error() string { return d.Reason }

func (inst *Instance) watch() {
	for inst.ended.Err() == nil {
		ended, err := inst.runner.backends.Hypervisor.Client.Wait(inst.ended, &hypervisor.Instance{Id: inst.ID})
		switch {
		case err == nil:
			inst.Detach(errdefs.Conflict.Errorf("%w", &Death{ended.GetReason()}))
		case errors.Is(err, errdefs.NotFound):
			inst.Detach(errdefs.Conflict.Errorf("%w", &Death{err.Error()}))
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
	return inst.runner.Remove(ctx, inst.ID)
}

// Open makes the guest a machine of its own, and only then opens its link.
func (inst *Instance) Open(ctx context.Context, identity guest.Identity) error {
	links := inst.runner.backends.Network
	identity.Online = links.Info.GetLinkKind() != network.LinkKind_LINK_KIND_ISOLATED
	if err := inst.Guest.Renew(ctx, identity); err != nil {
		return err
	}
	_, err := links.Client.Bind(ctx, &network.PolicyRequest{Id: inst.ID})
	return err
}
