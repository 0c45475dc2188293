package sandbox

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm"
)

// Network is a policy as it was given. The zero value is the public internet.
type Network = policy.Lists

// Egress is where a sandbox may go, and the secrets that it may use there.
// It belongs to the sandbox and its forks, and never to a snapshot.
type Egress struct {
	Network Network    `json:"network,omitzero"`
	Secrets secret.Set `json:"secrets,omitempty"`
}

// networks turns a record's Egress into what its VM's link enforces.
type networks struct{ *Parts }

// egressChange checks the settings' network and secrets, and returns the edit that applies them.
func (n networks) egressChange(owner string, settings Settings) (func(*Egress), error) {
	backend := n.Backends.Network.Name
	if given := settings.Network; given != nil {
		if _, err := given.Parse(); err != nil {
			return nil, err
		}
		if owner != tenant.Admin {
			if err := given.CheckWithin(n.Tenants.SettingsOf(owner).Network); err != nil {
				return nil, err
			}
		}
		if len(given.Allow) > 0 && !n.Launcher.Connected() {
			return nil, errdefs.Unsupported.Errorf("network.allow: the network backend %q cannot allow %q: its links lead nowhere", backend, given.Allow[0])
		}
	}
	if len(settings.Secrets) > 0 && !n.Launcher.Connected() {
		return nil, errdefs.Unsupported.Errorf("secrets: the network backend %q cannot send them: its links lead nowhere", backend)
	}
	sealed, err := n.Vault.Seal(settings.Secrets)
	return func(egress *Egress) {
		if settings.Network != nil {
			egress.Network = *settings.Network
		}
		if settings.Secrets != nil {
			egress.Secrets = sealed
		}
	}, err
}

// checkClash refuses a variable that a placeholder would hide.
func (e Egress) checkClash(env map[string]string) error {
	for _, name := range slices.Sorted(maps.Keys(e.Secrets)) {
		if _, ok := env[name]; ok {
			return errdefs.Invalid.Errorf("%s is both in env and a secret: leave it out of one", name)
		}
	}
	return nil
}

// unseal gives the policy even if the secrets fail.
func (n networks) unseal(record Record) (vm.Egress, error) {
	secrets, authority, err := n.Vault.Open(record.Secrets)
	return vm.Egress{Policy: vm.PolicyOf(n.bounded(record)), Secrets: secrets, Authority: authority}, err
}

// setEnv takes the environment without secrets, and adds the record's.
func (r *Record) setEnv(plain []string) {
	if r.Env, r.PlainEnv = r.Secrets.Env(plain), nil; len(r.Secrets) > 0 {
		r.PlainEnv = append([]string{}, plain...)
	}
}

// plainEnv is the environment that the sandbox's snapshots carry.
func (r Record) plainEnv() []string {
	if r.PlainEnv != nil {
		return r.PlainEnv
	}
	return r.Env
}

// trust readies a guest for its secrets. One that has had them may have harmed its
// own files since, which must not keep it from waking or its secrets from changing.
func (n networks) trust(ctx context.Context, inst *vm.Instance, record Record, firstTime bool) error {
	if len(record.Secrets) == 0 {
		return nil
	}
	ctx, stop := inst.WhileAlive(ctx) // a pause would otherwise hold the call until the next resume
	defer stop()
	err := n.Vault.Trust(ctx, inst.Guest, record.Env)
	if err == nil {
		n.trustInServices(ctx, inst, record)
	}
	if err != nil && !firstTime && ctx.Err() == nil {
		slog.Warn("a sandbox may be unable to use its secrets", "sandbox", record.ID, "error", err)
		return nil
	}
	return err
}

// trustInServices does the same in the containers of a Compose stack. A service may have ended, or have a read-only root.
func (n networks) trustInServices(ctx context.Context, inst *vm.Instance, record Record) {
	if len(record.Secrets) == 0 {
		return
	}
	for _, service := range record.Services {
		if err := n.Vault.Trust(ctx, serviceFiles{inst.Guest, service}, nil); err != nil && ctx.Err() == nil {
			slog.Info("a service cannot use its sandbox's secrets", "sandbox", record.ID, "service", service, "error", err)
		}
	}
}

// serviceFiles are those of a service's container, as root.
type serviceFiles struct {
	guest   *guest.Client
	service string
}

func (f serviceFiles) ReadFile(ctx context.Context, target guest.Path, output io.Writer) error {
	return f.guest.ReadFile(ctx, guest.Path{Name: target.Name, User: "0", Service: f.service}, output)
}

func (f serviceFiles) WriteFile(ctx context.Context, target guest.Path, mode uint32, content io.Reader) error {
	return f.guest.WriteFile(ctx, guest.Path{Name: target.Name, User: "0", Service: f.service}, mode, content)
}

// bind lets a renewed guest out.
func (n networks) bind(ctx context.Context, inst *vm.Instance, record Record) error {
	egress, err := n.unseal(record)
	if err != nil {
		return err
	}
	return inst.Bind(ctx, egress)
}

// bindIncoming is bind for a VM that will replace the sandbox's own. Changes of the policy reach it from now on.
func (op *Operation) bindIncoming(ctx context.Context, inst *vm.Instance) error {
	return op.LockRecord(ctx, func(*Editor) error {
		op.incoming = inst
		return op.m.networks.bind(ctx, inst, op.Record())
	})
}

func (op *Operation) forgetIncoming() {
	_ = op.LockRecord(context.Background(), func(*Editor) error { op.incoming = nil; return nil })
}

// adoptLink tells the backend what is on record, since the last daemon may have died in the middle of a change.
func (n networks) adoptLink(ctx context.Context, inst *vm.Instance, record Record) {
	egress, err := n.unseal(record)
	if err != nil {
		slog.Error("a sandbox runs on without its secrets", "sandbox", record.ID, "error", err)
	}
	inst.BindAdopted(ctx, egress)
}

// setLinks applies a policy and secrets to the sandbox's VM, and to one that is about to replace it.
func (e *Editor) setLinks(ctx context.Context, egress vm.Egress) (err error) {
	_, inst := e.current()
	if e.incoming != nil && e.incoming != inst {
		err = e.incoming.SetEgress(ctx, egress)
		if e.incoming.HasEnded() { // its start has failed
			err = nil
		}
	}
	if inst != nil {
		err = errors.Join(err, inst.SetEgress(ctx, egress))
	}
	return err
}

// editEgress is Edit for a change of the network or the secrets. The guest is readied for new secrets afterwards,
// so that one that hangs cannot put off the change. If it cannot be readied for its first, those are taken back.
func (s *Sandbox) editEgress(ctx context.Context, newSecrets bool, edit func(*Record)) error {
	first := len(s.Record().Secrets) == 0
	err := s.LockRecord(ctx, func(e *Editor) error { return e.saveEgress(ctx, edit) })
	record, inst := s.current()
	if err != nil || !newSecrets || inst == nil {
		return err
	} else if err = s.m.networks.trust(ctx, inst, record, first); err == nil || !first || inst.HasEnded() { // its next VM is readied when it starts
		return nil
	}
	ctx = context.WithoutCancel(ctx)
	return errors.Join(err, s.LockRecord(ctx, func(e *Editor) error {
		return e.saveEgress(ctx, func(record *Record) {
			record.Secrets = nil
			record.setEnv(record.plainEnv())
		})
	}))
}

// saveEgress asks the backend before it stores anything, since the backend has the last word.
func (e *Editor) saveEgress(ctx context.Context, edit func(*Record)) error {
	if err := e.m.Claim(ctx, e); err != nil {
		return err
	}
	old, inst := e.current()
	record := old
	edit(&record)
	egress, err := e.m.networks.unseal(record)
	if inst == nil {
		err = e.m.Launcher.CheckPolicy(ctx, egress.Policy)
	}
	if err != nil {
		return err
	}
	if err = e.setLinks(ctx, egress); err == nil {
		err = e.Save(ctx, record)
	}
	if err != nil {
		before, _ := e.m.networks.unseal(old)
		if undoErr := e.setLinks(ctx, before); undoErr != nil {
			slog.Error("putting a sandbox's network policy back", "sandbox", e.ID, "error", undoErr)
		}
	}
	return err
}
