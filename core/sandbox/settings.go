package sandbox

import (
	"context"
	"time"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/egress/secret"
)

// Settings can be changed while a sandbox lives. What is nil stays as it is.
type Settings struct {
	Labels map[string]string
	// TTL kills the sandbox after this long, and IdlePause pauses it after this long without a call. 0 is never.
	TTL, IdlePause *time.Duration
	Lifecycle      *Lifecycle
	// Lease pauses it after this long without a renewal. 0 is none.
	Lease *time.Duration
	// Checkpoints is how many to keep, one from before each step.
	Checkpoints *int
	// Network replaces the whole policy, and Secrets all the secrets.
	Network *Network
	Secrets map[string]secret.Plain
}

// apply leaves the network and the secrets to egressChange.
func (settings Settings) apply(record *Record) {
	if settings.Labels != nil {
		record.Labels = settings.Labels
	}
	if settings.TTL != nil {
		record.setTTL(*settings.TTL)
	}
	if settings.Lifecycle != nil {
		record.Lifecycle = *settings.Lifecycle
	}
	if settings.Lease != nil {
		record.Lease = *settings.Lease
		record.reclaim()
	}
	if settings.Checkpoints != nil {
		record.Checkpoints = *settings.Checkpoints
	}
	if settings.IdlePause != nil {
		record.IdlePause = *settings.IdlePause
	}
}

// Update changes a sandbox's settings. It does not wake it, or wait for an operation.
func (m *Manager) Update(ctx context.Context, id string, settings Settings) (Status, error) {
	if err := label.Check(settings.Labels); err != nil {
		return Status{}, err
	}
	s, err := m.Find(ctx, id)
	if err != nil {
		return Status{}, err
	}
	changeEgress, err := m.networks.egressChange(s.Record().Tenant, settings)
	if err != nil {
		return Status{}, err
	}
	s.renew()
	if settings.Network == nil && settings.Secrets == nil {
		err = s.Edit(ctx, func(record *Record) error { settings.apply(record); return nil })
	} else {
		err = s.editEgress(ctx, settings.Secrets != nil, func(record *Record) {
			settings.apply(record)
			changeEgress(&record.Egress)
			record.setEnv(record.plainEnv())
		})
	}
	if err != nil {
		return Status{}, err
	}
	return s.Status(), nil
}
