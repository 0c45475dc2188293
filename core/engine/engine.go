// Package engine puts core together over one data directory.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/reconcile"
	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/build"
	"github.com/forkd/forkd/core/cluster"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/engine/space"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/sandbox/changes"
	"github.com/forkd/forkd/core/sandbox/commands"
	"github.com/forkd/forkd/core/sandbox/diskquota"
	"github.com/forkd/forkd/core/sandbox/history"
	"github.com/forkd/forkd/core/sandbox/outbox"
	"github.com/forkd/forkd/core/sandbox/pool"
	"github.com/forkd/forkd/core/sandbox/ports"
	"github.com/forkd/forkd/core/sandbox/reclaim"
	"github.com/forkd/forkd/core/sandbox/workspace"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/transfer"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/audit"
	"github.com/forkd/forkd/core/tenant/event"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/vm"
	"github.com/forkd/forkd/core/vm/admission"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/vm/cgroup"
	"github.com/forkd/forkd/core/volume"
)

// Options are what an engine is made from.
type Options struct {
	Registry backend.Registry
	// Backends, if set, are used in place of the registry's. The engine closes them.
	Backends *backend.Set
	// Agent is the path of forkd-agent.
	Agent string
	// IsDiskLow, if set, is asked in place of the data directory's file system.
	IsDiskLow func() bool
	// Accept may refuse the backends, before anything is written to the data directory.
	Accept func(*backend.Set) error
}

// Engine is a running core.
type Engine struct {
	Config    config.Config
	Backends  *backend.Set
	Tenants   *tenant.Registry
	Admission *admission.Controller
	Audit     *audit.Log
	Snapshots *snapshot.Catalog
	Builds    *build.Service
	Volumes   *volume.Manager
	// Sandboxes covers the whole cluster, if there is one. Local is this host's own part, which the features below work on.
	Sandboxes  sandbox.Service
	Local      *sandbox.Manager
	Commands   *commands.Service
	History    *history.Service
	Changes    *changes.Service
	Outbox     *outbox.Service
	Ports      *ports.Service
	Pool       *pool.Pool
	Workspaces *workspace.Manager
	Space      *space.Service
	Events     event.Bus
	Calls      idempotency.Ledger
	// Cluster is nil on a host that is alone.
	Cluster *cluster.Cluster

	store      *store.Store
	reconciler *reconcile.Reconciler
	launcher   *vm.Launcher
	meter      *diskquota.Meter
	reclaimer  *reclaim.Reclaimer
}

// Open starts the backends and recovers what the last daemon left. The caller has claimed the data directory.
func Open(ctx context.Context, options Options) (*Engine, error) {
	e := &Engine{Config: options.Registry.Config, reconciler: reconcile.New()}
	if err := e.open(tenant.As(ctx, tenant.Admin), options); err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Engine) path(name string) string { return filepath.Join(e.Config.DataDir, name) }

func (e *Engine) open(ctx context.Context, options Options) error {
	groups, err := cgroup.Open(e.Config.CgroupParent)
	if err != nil {
		return err
	}
	options.Registry.Cgroup = groups.Plugins
	inUse, err := e.backendsInUse()
	if err != nil {
		return err
	}
	if e.Backends = options.Backends; e.Backends == nil {
		if e.Backends, err = options.Registry.Start(ctx, inUse); err != nil {
			return err
		}
	}
	noJails := vm.CheckJails(e.Config, e.Backends)
	if noJails != nil && e.Config.Jail != nil && *e.Config.Jail {
		return fmt.Errorf("jail is true, and here %w", noJails)
	}
	if options.Accept != nil {
		if err := options.Accept(e.Backends); err != nil {
			return err
		}
	}
	if e.store, err = store.Open(e.path("store.db")); err != nil {
		return err
	}
	if e.Tenants, err = tenant.Open(e.store); err != nil {
		return err
	}
	e.Tenants.OnDelete(e.Calls.Erase)
	tags, err := e.connect(ctx)
	if err != nil {
		return err
	}
	e.Admission, e.Audit = e.newController(), audit.New(e.path("audit.log"), e.Config.Limits.AuditBytes)
	images, err := image.Open(e.Config.DataDir)
	if err != nil {
		return err
	}
	e.Snapshots, err = snapshot.Open(snapshot.Options{
		Dir: e.path("snapshots"), Backends: e.Backends, Images: images, Events: &e.Events, Tenants: e.Tenants, Directory: tags, Reconciler: e.reconciler,
		CompactDepth: e.Config.CompactDepth, PatchBytes: e.Config.PatchBytes, Cache: &transfer.Cache{Dir: e.path("transfers"), Limit: e.Config.Limits.CacheBytes},
	})
	if err != nil {
		return err
	}
	e.Tenants.OnDelete(e.Snapshots.EraseOwned)
	if err := fsutil.WriteJSON(e.path(backendsFile), e.Backends.Names()); err != nil {
		return err
	}
	launcher := vm.NewLauncher(e.Backends, images, e.path(instancesDir), e.Admission, e.reconciler)
	groups.MaxThreads = e.Config.Limits.VMMThreads
	launcher.Groups, launcher.MaxSpares, e.launcher = groups, e.Config.SpareVMMs, launcher
	if noJails == nil {
		launcher.Jails.Enable(e.Config)
	}
	e.Builds, err = build.Open(build.Options{
		Catalog: e.Snapshots, Launcher: launcher, Agent: options.Agent, Store: e.store, Tenants: e.Tenants,
		UploadDir: e.path("uploads"), UploadBytes: e.Config.Limits.UploadBytes, DebianMirror: e.Config.DebianMirror, RegistryMirrors: e.Config.RegistryMirrors,
	})
	if err != nil {
		return err
	}
	if e.Volumes, err = volume.Open(volume.Parts{DataDir: e.Config.DataDir, Store: e.store, Tenants: e.Tenants, Limits: e.Config.Limits}); err != nil {
		return err
	}
	e.Tenants.OnDelete(e.Volumes.Erase)
	if err := e.openSandboxes(ctx, launcher); err != nil {
		return err
	}
	if err := e.Volumes.Start(); err != nil {
		return err
	}
	if e.Workspaces, err = workspace.Open(e.store, e.Sandboxes, e.Snapshots); err != nil {
		return err
	}
	e.Tenants.OnDelete(e.Workspaces.EraseOwned)
	if err := e.Tenants.FinishDeletions(ctx); err != nil {
		slog.Error("a tenant is only partly deleted: delete it again", "error", err)
	}
	e.Space = space.Start(space.Parts{DataDir: e.Config.DataDir, Snapshots: e.Snapshots, Builds: e.Builds, Volumes: e.Volumes, Sandboxes: e.Local, History: e.History}, options.IsDiskLow)
	if e.Cluster != nil {
		return e.Cluster.Start(ctx)
	}
	return nil
}

// LoopbackOnly reports whether nothing may listen beyond loopback, since guests are emulated and that was not allowed.
func (e *Engine) LoopbackOnly() bool { return e.Backends.Emulated() && e.Config.RequireKVM == nil }

const instancesDir, backendsFile = "instances", "backends.json"

// HasInstances reports whether a data directory has VMs, running or not.
func HasInstances(dataDir string) bool {
	ids, _ := plugin.IDsIn(filepath.Join(dataDir, instancesDir))
	return len(ids) > 0
}

// backendsInUse names the backends that hold instances: any others would not know of them.
func (e *Engine) backendsInUse() (names backend.Names, err error) {
	if !HasInstances(e.Config.DataDir) {
		return nil, nil
	}
	if err = fsutil.ReadJSON(e.path(backendsFile), &names); errors.Is(err, os.ErrNotExist) {
		return nil, nil
	}
	return names, err
}

// Close stops the engine once no call is in flight. Sandboxes run on.
func (e *Engine) Close() {
	if e.Space != nil {
		e.Space.Close()
	}
	if e.Cluster != nil {
		e.Cluster.Close()
	}
	if e.Builds != nil {
		e.Builds.Close()
	}
	if e.Local != nil {
		e.Pool.Close()
		e.Local.Close()
		e.meter.Close()
		e.reclaimer.Close()
		e.Ports.Close()
	}
	e.reconciler.Close()
	if e.launcher != nil {
		e.launcher.Close()
	}
	if e.Volumes != nil {
		e.Volumes.Close()
	}
	if e.Snapshots != nil {
		e.Snapshots.Close()
	}
	if e.Backends != nil {
		e.Backends.Close()
	}
	e.Audit.Close()
	if e.store != nil {
		if err := e.store.Close(); err != nil {
			slog.Error("closing the store", "error", err)
		}
	}
	_ = os.Remove(e.path("run")) // only if no plugin keeps anything there
}
