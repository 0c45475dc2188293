package sandbox

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"

	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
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

// egressChange checks the settings' network and secrets, and returns the edit that applies them.
func (m *Manager) egressChange(owner string, settings Settings) (func(*Egress), error) {
	backend := m.parts.Backends.Network.Name
	if given := settings.Network; given != nil {
		if _, err := given.Parse(); err != nil {
			return nil, err
		}
		if owner != tenant.Admin {
			if err := given.CheckWithin(m.parts.Tenants.SettingsOf(owner).Network); err != nil {
				return nil, err
			}
		}
		if len(given.Allow) > 0 && !m.parts.Runner.Connected() {
			return nil, errdefs.Unsupported.Errorf("network.allow: the network backend %q cannot allow %q: its links lead nowhere", backend, given.Allow[0])
		}
	}
	if len(settings.Secrets) > 0 && !m.parts.Runner.Connected() {
		return nil, errdefs.Unsupported.Errorf("secrets: the network backend %q cannot send them: its links lead nowhere", backend)
	}
	sealed, err := m.parts.Vault.Seal(settings.Secrets)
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
func (m *Manager) unseal(record Record) (vm.Egress, error) {
	secrets, authority, err := m.parts.Vault.Open(record.Secrets)
	return vm.Egress{Policy: vm.PolicyOf(m.bounded(record)), Secrets: secrets, Authority: authority}, err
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
func (m *Manager) trust(ctx context.Context, inst *vm.Instance, record Record, firstTime bool) error {
	if len(record.Secrets) == 0 {
		return nil
	}
	err := m.parts.Vault.Trust(ctx, inst.Guest, record.Env)
	if err != nil && !firstTime && ctx.Err() == nil {
		slog.Warn("a sandbox may be unable to use its secrets", "sandbox", record.ID, "error", err)
		return nil
	}
	return err
}

// openLink lets a renewed guest out.
func (m *Manager) openLink(ctx context.Context, inst *vm.Instance, record Record, isNew bool) error {
	egress, err := m.unseal(record)
	if err == nil {
		err = m.trust(ctx, inst, record, isNew)
	}
	if err != nil {
		return err
	}
	return inst.Bind(ctx, egress)
}

// adoptLink tells the backend what is on record, since the last daemon may have died in the middle of a change.
func (m *Manager) adoptLink(ctx context.Context, inst *vm.Instance, record Record) {
	egress, err := m.unseal(record)
	if err != nil {
		slog.Error("a sandbox runs on without its secrets", "sandbox", record.ID, "error", err)
	}
	inst.BindAdopted(ctx, egress)
}

// amendEgress is amend for an edit that changes the egress. The backend has the
// last word, so it is asked before anything is stored. It needs change.
func (m *Manager) amendEgress(ctx context.Context, s *sandbox, newSecrets bool, edit func(*Record)) error {
	old, inst := s.current()
	record := old
	edit(&record)
	if inst == nil {
		if err := m.parts.Runner.CheckPolicy(ctx, vm.PolicyOf(m.bounded(record))); err != nil {
			return err
		}
		return m.amend(s, edit)
	}
	egress, err := m.unseal(record)
	if err == nil && len(old.Secrets) == 0 {
		err = m.trust(ctx, inst, record, true)
	}
	if err == nil {
		err = inst.SetEgress(ctx, egress)
	}
	if err != nil {
		return err
	}
	if err := m.amend(s, edit); err != nil {
		before, _ := m.unseal(old)
		return errors.Join(err, inst.SetEgress(ctx, before))
	}
	if newSecrets && len(old.Secrets) > 0 { // last, so that a guest that hangs cannot put off the change
		_ = m.trust(ctx, inst, record, false)
	}
	return nil
}
