package bench

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/vm/cgroup"
	"github.com/forkd/forkd/plugins/hypervisor/bare"
)

const (
	// firstResult is what every child computes, and every time runs up to.
	firstResult = "float(np.random.rand(100, 100).sum())"
	parent      = label.DefaultTag
	// memoryLimitMiB is set because users set one. No child here comes near it.
	memoryLimitMiB = 1024
	// These are values of pool_size.
	noPool, autoPool = "0", "auto"
)

// rig is a data directory beside the user's, which shares its kernel and image, and a daemon on it.
type rig struct {
	Options
	*client.Client
	report Report

	dir, data string
	lock      *os.File
	token     string
	poolSize  string
	// child is what each spawn and fork asks for.
	child   api.ChildOptions
	restore bare.Restore
}

// forkd runs this program on the rig's data directory.
func (r *rig) forkd(args ...string) error {
	cmd := exec.Command("/proc/self/exe", args...)
	if cmd.Path, _ = os.Executable(); r.ConfigFile != "" {
		cmd.Args = append(cmd.Args, "--config", r.ConfigFile)
	}
	cmd.Env = append(os.Environ(), "FORKD_DATA_DIR="+r.data, "FORKD_PLUGIN_DIR="+r.Config.PluginDir, "FORKD_LISTEN=127.0.0.1:0",
		"FORKD_URL=", "FORKD_TOKEN=", "FORKD_POOL_SIZE="+r.poolSize, "FORKD_COMPACT_DEPTH=0")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true} // so that Ctrl-C leaves no daemon half started, and no children
	if said, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("forkd %s on %s: %w: %s", args[0], r.data, err, bytes.TrimSpace(said))
	}
	return nil
}

func (r *rig) open(ctx context.Context) (err error) {
	r.dir = filepath.Join(r.Config.DataDir, "bench")
	r.data, r.poolSize = filepath.Join(r.dir, "data"), noPool
	if err := os.MkdirAll(r.dir, 0o700); err != nil {
		return err
	}
	if r.lock, err = fsutil.TryLock(r.dir); err != nil {
		return fmt.Errorf("another benchmark may be running: %w", err)
	}
	if err := r.clear(); err != nil { // what a run that was killed has left
		return err
	}
	for _, directory := range []string{"assets", "blobs", "bin"} {
		if err := linkFiles(filepath.Join(r.Config.DataDir, directory), filepath.Join(r.data, directory)); err != nil {
			return err
		}
	}
	if err := r.start(); err != nil {
		return err
	}
	r.Progress("booting the parent")
	if _, err := r.CreateSnapshot(ctx, api.SnapshotRequest{Tag: parent}); err != nil {
		return err
	}
	return r.describe(ctx)
}

func linkFiles(from, to string) error {
	names, err := fsutil.Names(from)
	err = errors.Join(err, os.MkdirAll(to, 0o700))
	for _, name := range names {
		if info, _ := os.Stat(filepath.Join(from, name)); info != nil && info.Mode().IsRegular() {
			err = errors.Join(err, os.Symlink(filepath.Join(from, name), filepath.Join(to, name)))
		}
	}
	return err
}

func (r *rig) start() error {
	// Under cgroup v2 the daemon can set limits only if this process has made way, as a daemon does.
	if _, err := cgroup.Open(r.Config.CgroupParent); err != nil {
		return err
	}
	if err := r.forkd("start"); err != nil {
		return err
	}
	address, err := datadir.ReadAddress(r.data)
	if err == nil {
		r.token, err = datadir.ReadToken(r.data)
	}
	if err == nil {
		r.Client, err = client.New(address.URL, r.token)
	}
	return err
}

func (r *rig) restart(poolSize string) error {
	if err := r.forkd("stop"); err != nil {
		return err
	}
	r.poolSize = poolSize
	return r.start()
}

// describe learns from a first child what the daemon runs on.
func (r *rig) describe(ctx context.Context) error {
	r.report = newReport()
	r.child = api.ChildOptions{Env: map[string]string{"FORKD_BENCH": "1"}, MemoryLimitMiB: new(int64(memoryLimitMiB))}
	children, err := r.spawn(ctx, parent, 1)
	if errors.Is(err, errdefs.Unsupported) {
		r.report.note("Children have no memory limit: %v", err)
		r.child.MemoryLimitMiB = nil
		children, err = r.spawn(ctx, parent, 1)
	}
	if err != nil {
		return err
	}
	r.report.Hypervisor, r.report.Isolation = children[0].Hypervisor, children[0].Isolation
	if r.restore, err = local.BareVMM(r.Config, r.report.Hypervisor); err != nil {
		return err
	}
	manifest, err := r.manifestOf(ctx, parent)
	r.report.HypervisorVersion, r.report.GuestMiB = manifest.Hypervisor.Version, manifest.Machine.MemoryMiB
	return errors.Join(err, fsutil.ReadJSON(filepath.Join(r.data, "backends.json"), &r.report.Backends), r.killAll(ctx))
}

func (r *rig) clear() error {
	if fsutil.Exists(r.data) {
		if err := r.forkd("stop", "--kill"); err != nil {
			return err
		}
	}
	names, err := fsutil.Names(r.dir)
	for _, name := range names {
		err = errors.Join(err, os.RemoveAll(filepath.Join(r.dir, name)))
	}
	return err
}

func (r *rig) close() error {
	if r.lock == nil {
		return nil
	}
	defer r.lock.Close()
	if err := r.clear(); err != nil {
		return err
	}
	return os.Remove(r.dir)
}

func (r *rig) spawn(ctx context.Context, tag string, count int) ([]api.Sandbox, error) {
	options := r.child
	options.N = &count
	return r.Spawn(ctx, api.SpawnRequest{SnapshotTag: tag, ChildOptions: options})
}

func (r *rig) eval(ctx context.Context, id, code string) error {
	result, err := r.Eval(ctx, id, api.EvalRequest{Code: code, TimeoutSecs: new(0.0)})
	if err == nil && result.Error != nil {
		err = fmt.Errorf("the guest's code failed: %s", *result.Error)
	}
	return err
}

// answered returns when each child has computed its first result.
func (r *rig) answered(ctx context.Context, children []api.Sandbox) error {
	return inParallel(len(children), func(i int) error { return r.eval(ctx, children[i].ID, firstResult) })
}

// warmChildren returns children that have answered.
func (r *rig) warmChildren(ctx context.Context, count int) ([]api.Sandbox, error) {
	defer awaitRestock(time.Now())
	children, err := r.spawn(ctx, parent, count)
	if err == nil {
		err = r.answered(ctx, children)
	}
	return children, err
}

// kill has as many calls under way as a group of the Python client has.
func (r *rig) kill(ctx context.Context, children []api.Sandbox) error {
	var group errgroup.Group
	group.SetLimit(128)
	for _, child := range children {
		group.Go(func() error { return r.Kill(context.WithoutCancel(ctx), child.ID) })
	}
	return group.Wait()
}

func (r *rig) killAll(ctx context.Context) error {
	left, err := r.Sandboxes(context.WithoutCancel(ctx))
	return errors.Join(err, r.kill(ctx, left))
}
