package engine

import (
	"context"
	"errors"
	"time"

	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/cluster/migration"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/changes"
	"github.com/forkd/forkd/core/sandbox/commands"
	"github.com/forkd/forkd/core/sandbox/diskquota"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"
	"github.com/forkd/forkd/core/sandbox/pool"
	"github.com/forkd/forkd/core/sandbox/ports"
	"github.com/forkd/forkd/core/sandbox/reclaim"
	"github.com/forkd/forkd/core/sandbox/selffork"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/volume"
)

// openSandboxes puts the features on the state machine, and the cluster around it.
func (e *Engine) openSandboxes(ctx context.Context, launcher *vm.Launcher) error {
	m := sandbox.New(sandbox.Parts{
		Store: e.store, Backends: e.Backends, Launcher: launcher, Snapshots: e.Snapshots, Restorable: e.Builds.Restorable, Volumes: e.Volumes,
		Limits: e.Config.Limits, Events: &e.Events, Tenants: e.Tenants, Vault: secret.NewVault(e.Config.DataDir),
		LeaseGrace: time.Duration(e.Config.LeaseGraceSecs) * time.Second,
	})
	e.Sandboxes, e.Local = m, m
	e.History, e.Outbox = history.New(m, e.path("history")), outbox.New(m, e.path("outbox"))
	e.Commands, e.Changes = commands.New(m, e.History), changes.New(m, e.History)
	e.Ports, e.meter = ports.New(m, e.LoopbackOnly()), diskquota.New(m)
	e.reclaimer = reclaim.New(m)
	families := selffork.New(m)
	e.Pool = pool.New(m, e.Config.PoolSize)
	if c := e.Cluster; c != nil {
		m.NewID, m.Node, launcher.Admitter, families.InTransit = c.NewID, c.Name, c.Quotas, c.Migrator.InTransit
		e.Sandboxes = c.Wrap(membership.Parts{Admission: e.Admission, Tenants: e.Tenants, Snapshots: e.Snapshots, Events: &e.Events, Sandboxes: m}, e.History, e.Outbox)
	} else {
		m.Claim = migration.RefuseStored
	}
	return m.Recover(ctx)
}

// connect returns nothing for a host that is alone.
func (e *Engine) connect(ctx context.Context) (snapshot.Directory, error) {
	if e.Config.Cluster.Store == "" {
		return nil, membership.RefuseAlone(e.Config.DataDir)
	}
	sandboxes, sandboxesErr := sandbox.Records(e.store).All()
	volumes, volumesErr := volume.Records(e.store).All()
	err := errors.Join(sandboxesErr, volumesErr)
	if err == nil {
		e.Cluster, err = cluster.Connect(ctx, e.Config, len(sandboxes)+len(volumes)+len(e.Tenants.List()) > 0)
	}
	if err != nil {
		return nil, err
	}
	e.Tenants.Join(e.Cluster.Accounts)
	return e.Cluster.Tags, nil
}
