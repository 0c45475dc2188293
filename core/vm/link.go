package vm

import (
	"context"
	"errors"
	"log/slog"
	"sync"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
)

// Egress is where an instance's link leads. The zero value is the default policy, without secrets.
type Egress struct {
	Policy    *network.Policy
	Secrets   []*network.Secret
	Authority *network.Authority
}

// PolicyOf puts a policy into the backend's terms.
func PolicyOf(lists policy.Lists) *network.Policy {
	return &network.Policy{Restricted: lists.Allow != nil, Allow: lists.Allow, Deny: lists.Deny}
}

func (e Egress) request(id string) *network.PolicyRequest {
	return &network.PolicyRequest{Id: id, Policy: e.Policy, Secrets: e.Secrets, Authority: e.Authority}
}

// link remembers what the backend was told, which keeps it in memory alone and may lose it.
type link struct {
	// mu is held through each call that sends egress, so that an old one never follows a new one.
	mu     sync.Mutex
	egress Egress
}

// Connected reports whether links lead anywhere.
func (l *Launcher) Connected() bool {
	return l.backends.Network.Info.GetLinkKind() != network.LinkKind_LINK_KIND_ISOLATED
}

// Open makes the guest a machine of its own, and only then opens its link.
func (inst *Instance) Open(ctx context.Context, identity guest.Identity, egress Egress) error {
	if err := inst.Renew(ctx, identity); err != nil {
		return err
	}
	return inst.Bind(ctx, egress)
}

// Renew makes the guest a machine of its own. Its link stays closed until Bind.
func (inst *Instance) Renew(ctx context.Context, identity guest.Identity) error {
	identity.Online = inst.launcher.Connected()
	return inst.Guest.Renew(ctx, identity)
}

// Bind opens the link, and opens it again whenever the backend loses it. Call it once.
func (inst *Instance) Bind(ctx context.Context, egress Egress) error {
	inst.link.egress = egress
	err := inst.rebind(ctx)
	if err == nil {
		go inst.keepBound(false)
	}
	return err
}

// BindAdopted is Bind for an instance that runs on whatever happens, so it goes on trying.
func (inst *Instance) BindAdopted(ctx context.Context, egress Egress) {
	if inst.Bind(ctx, egress) != nil {
		go inst.keepBound(true)
	}
}

// SetEgress changes where the link leads. After an error it leads where it did.
func (inst *Instance) SetEgress(caller context.Context, egress Egress) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	inst.link.mu.Lock()
	defer inst.link.mu.Unlock()
	links := inst.launcher.backends.Network.Client
	_, err := links.SetPolicy(ctx, egress.request(inst.ID))
	switch {
	case err == nil:
		inst.link.egress = egress
	case !errors.Is(err, errdefs.Invalid) && !errors.Is(err, errdefs.Unsupported): // it may have acted
		_, undoErr := links.SetPolicy(ctx, inst.link.egress.request(inst.ID))
		err = errors.Join(err, undoErr)
	}
	return err
}

// CheckPolicy asks the backend whether it can enforce a policy, on a link that no VM has.
func (l *Launcher) CheckPolicy(caller context.Context, policy *network.Policy) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	links, trial := l.backends.Network.Client, &network.Instance{Id: ident.New("vm")}
	_, err := links.Prepare(ctx, trial)
	if err == nil {
		_, err = links.Bind(ctx, Egress{Policy: policy}.request(trial.Id))
	}
	_, releaseErr := links.Release(ctx, trial)
	return errors.Join(err, releaseErr)
}

func (inst *Instance) rebind(caller context.Context) error {
	ctx, cancel := uninterrupted(caller)
	defer cancel()
	inst.link.mu.Lock()
	defer inst.link.mu.Unlock()
	_, err := inst.launcher.backends.Network.Client.Bind(ctx, inst.link.egress.request(inst.ID))
	return err
}

// keepBound runs until the instance ends, or turns out to have a backend that loses nothing.
func (inst *Instance) keepBound(closed bool) {
	for warned := false; ; {
		if !closed {
			_, err := inst.launcher.backends.Network.Client.Wait(inst.ended, &network.Instance{Id: inst.ID}, plugin.Unhurried())
			if errors.Is(err, errdefs.Unsupported) {
				return
			}
			closed = err == nil
		}
		if closed && inst.ended.Err() == nil {
			err := inst.rebind(inst.ended)
			if closed = err != nil; closed && !warned && inst.ended.Err() == nil {
				slog.Warn("a VM's link is closed, and cannot be opened yet", "instance", inst.ID, "error", err)
			}
			warned = closed
		}
		if ctxutil.Sleep(inst.ended, rewatchDelay) != nil {
			return
		}
	}
}

// Denials lists what an instance's link has refused lately.
func (l *Launcher) Denials(ctx context.Context, id string) ([]*network.Denial, error) {
	list, err := l.backends.Network.Client.Denials(ctx, &network.Instance{Id: id})
	if errors.Is(err, errdefs.Unsupported) || errors.Is(err, errdefs.NotFound) {
		return nil, nil
	}
	return list.GetDenials(), err
}
