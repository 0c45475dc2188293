package local

import (
	"context"
	"errors"
	"fmt"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/build"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/cluster/membership"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/engine"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/plugins/hypervisor/firecracker"
)

const buildingParent = "booting the parent and saving it as the snapshot " + label.DefaultTag

// Download gets all that needs the internet: the VMM, the kernel, the image, and
// the images of the shipped templates that are named. It is safe to repeat.
func Download(ctx context.Context, cfg config.Config, progress Progress, templates ...string) error {
	wanted := make([]template.Template, len(templates))
	for i, name := range templates {
		var err error
		if wanted[i], err = template.Shipped(name); err != nil {
			return err
		}
	}
	if _, err := engineOptions(cfg); err != nil {
		return err
	}
	// All that is missing is named at once, and before any slow step.
	if !isSetUp(cfg) {
		_, noFormatter := image.FindFormatter()
		if err := errors.Join(image.CheckBuildTools(), noFormatter, checkBackends(ctx, cfg)); err != nil {
			return err
		}
	}
	if err := fetchVMM(ctx, cfg, progress); err != nil {
		return err
	}
	images, err := image.Open(cfg.DataDir)
	if err != nil {
		return err
	}
	options := image.Options{Progress: progress, DebianMirror: cfg.DebianMirror}
	kernel, err := images.EnsureKernel(ctx, options)
	if err == nil {
		_, err = images.ModuleTree(ctx, kernel)
	}
	if err != nil {
		return err
	}
	if _, err := images.EnsurePythonImage(ctx, options); err != nil {
		return err
	}
	for _, shipped := range wanted {
		options.Suite = shipped.Debian
		options.Progress = func(line string) { progress(shipped.Tag + ": " + line) }
		if err := images.Stock(ctx, options, shipped.Packages...); err != nil {
			return err
		}
	}
	return nil
}

func isSetUp(cfg config.Config) bool {
	if !fsutil.Exists(cfg.DataDir) {
		return false
	}
	images, err := image.Open(cfg.DataDir)
	if err != nil {
		return false
	}
	_, noKernel := images.Kernel()
	_, noImage := images.PythonImage()
	return noKernel == nil && noImage == nil
}

// checkBackends passes a host whose only lack is the Firecracker that set-up will fetch.
func checkBackends(ctx context.Context, cfg config.Config) error {
	if needsFirecracker(cfg) {
		return nil
	}
	return probe(ctx, cfg, func(*backend.Set) {})
}

func needsFirecracker(cfg config.Config) bool {
	if (cfg.Hypervisor != backend.Auto && cfg.Hypervisor != "firecracker") || cfg.Firecracker != "" {
		return false
	}
	return firecracker.IsMissing(builtinSettings(cfg)["firecracker"])
}

func fetchVMM(ctx context.Context, cfg config.Config, progress Progress) error {
	if !needsFirecracker(cfg) {
		return nil
	}
	_, err := image.EnsureFirecracker(ctx, cfg.DataDir, cfg.FirecrackerReleases, progress)
	if err == nil {
		return nil
	}
	err = fmt.Errorf("%w\nPut a firecracker on PATH, or set FORKD_HYPERVISOR=qemu to do without", err)
	if !isSetUp(cfg) || ctx.Err() != nil {
		return err
	}
	progress(err.Error()) // what has worked without it goes on
	return nil
}

// Setup is Download, and then makes the default snapshot: through the data directory's daemon if it has one.
func Setup(ctx context.Context, cfg config.Config, progress Progress, templates ...string) error {
	if err := Download(ctx, cfg, progress, templates...); err != nil {
		return err
	}
	for {
		var err error
		if daemon := Find(ctx, cfg, false); daemon != nil {
			err = buildThrough(ctx, daemon, progress)
		} else if !membership.IsMember(cfg.DataDir) { // or it has the cluster's
			cfg.Cluster.Store = "" // the first daemon on it joins
			err = buildHere(ctx, cfg, progress)
		}
		if !errors.Is(err, fsutil.ErrLocked) && !errors.Is(err, errBeingBuilt) {
			return err
		}
		if err := ctxutil.Sleep(ctx, busyInterval); err != nil {
			return err
		}
	}
}

var errBeingBuilt = errors.New("another client is building the snapshot")

func buildHere(ctx context.Context, cfg config.Config, progress Progress) error {
	options, err := engineOptions(cfg)
	if err != nil {
		return err
	}
	claim, err := datadir.Acquire(cfg.DataDir)
	if err != nil {
		return err
	}
	defer claim.Release()
	ctx = tenant.As(ctx, tenant.Admin)
	e, err := engine.Open(ctx, options)
	if err != nil {
		return err
	}
	defer e.Close()
	if e.Backends.Emulated() {
		progress(EmulationWarning)
	}
	if detail, err := e.Snapshots.Detail(ctx, label.DefaultTag); !errors.Is(err, errdefs.NotFound) {
		return errors.Join(err, adviseRebuild(detail.Unusable))
	}
	progress(buildingParent)
	started, err := e.Builds.Start(ctx, build.Request{Recipe: build.Recipe{Tag: label.DefaultTag}})
	if err == nil {
		_, err = started.Wait(ctx)
	}
	return err
}

func buildThrough(ctx context.Context, daemon *Daemon, progress Progress) error {
	c, err := daemon.Client("")
	if err != nil {
		return err
	}
	if err := checkDefault(ctx, c); !errors.Is(err, errdefs.NotFound) {
		return err
	}
	if host.CheckKVM() != nil {
		progress(EmulationWarning)
	}
	progress(buildingParent)
	if _, err = c.CreateSnapshot(ctx, api.SnapshotRequest{Tag: label.DefaultTag}); err == nil {
		return nil
	}
	// Another client may have been first.
	if raced := checkDefault(ctx, c); !errors.Is(raced, errdefs.NotFound) {
		return raced
	}
	return err
}

// checkDefault returns nil if the daemon can spawn from the default snapshot.
func checkDefault(ctx context.Context, c *client.Client) error {
	snapshots, err := c.Snapshots(ctx)
	if err != nil {
		return err
	}
	for _, found := range snapshots {
		switch {
		case found.Tag != label.DefaultTag:
		case found.Status == api.StatusWriting:
			return errBeingBuilt
		case !found.Bootable:
			return adviseRebuild(errors.New(found.Warning))
		default:
			return nil
		}
	}
	return errdefs.NotFound.Errorf("snapshot %s not found", label.DefaultTag)
}

func adviseRebuild(unusable error) error {
	if unusable == nil {
		return nil
	}
	return fmt.Errorf("%w. To make it anew: `forkd rmi --force %s && forkd setup`", unusable, label.DefaultTag)
}
