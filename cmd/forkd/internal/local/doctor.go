package local

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/vm/backend"
	"github.com/forkd/forkd/core/vm/cgroup"
)

// Verdict is how one check came out.
type Verdict string

// The verdicts. Only Fail keeps forkd from working.
const (
	OK   Verdict = "ok"
	Warn Verdict = "warn"
	Fail Verdict = "fail"
)

// Finding is one line of the doctor's report.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"status"`
	// Detail says how to fix what is wrong.
	Detail string `json:"detail"`
}

type report []Finding

// add records good if err is nil, and otherwise err with the given verdict.
func (r *report) add(check, good string, err error, verdict Verdict) {
	if err == nil {
		*r = append(*r, Finding{check, OK, good})
	} else {
		*r = append(*r, Finding{check, verdict, err.Error()})
	}
}

// Diagnose says what works on this host. It changes nothing.
func Diagnose(ctx context.Context, cfg config.Config) []Finding {
	var r report
	r.add("kvm", "runs guests", host.CheckKVM(), Warn)
	r.add("cgroups", "enforce limits on memory and CPU", cgroup.Check(cfg.CgroupParent), Warn)
	if err := probe(ctx, cfg, func(set *backend.Set) {
		r.addBackends(set)
		r.addConfinement(cfg, set)
		r.addKernel(readKernelSettings(cfg, set))
	}); err != nil {
		verdict := Fail
		if needsFirecracker(cfg) {
			verdict = Warn
		}
		r.add("backends", "", err, verdict)
	}
	agent, err := image.FindAgent(cfg.Agent)
	r.add("agent", agent, err, Fail)
	formatter, err := image.FindFormatter()
	r.add("mkfs.ext4", formatter, err, Fail)
	r.add("data directory", cfg.DataDir, checkWritable(cfg.DataDir), Fail)
	if isSetUp(cfg) {
		r.add("image", "the kernel and the image are built", nil, OK)
	} else {
		r.add("image tools", "installed", image.CheckBuildTools(), Fail)
		r.add("image", "", errors.New("not built yet: `forkd setup` or the first use does that"), Warn)
	}
	r.addDaemon(ctx, cfg)
	return r
}

func (r *report) addBackends(set *backend.Set) {
	for _, reason := range set.Hypervisor.Passed {
		r.add("hypervisor", "", reason, Warn)
	}
	r.add("hypervisor", set.Hypervisor.Name+" "+set.Hypervisor.Info.GetVersion(), nil, OK)
	var emulated error
	if set.Emulated() {
		emulated = errors.New(EmulationWarning)
	}
	r.add("isolation", set.Isolation(), emulated, Warn)
	for _, reason := range set.Storage.Passed {
		r.add("storage", "", reason, Warn)
	}
	r.add("memory", set.Memory.Name, nil, OK)
	disks := "disks are sparse copies"
	if set.Storage.Info.GetSharesBlocks() {
		disks = "disks share their blocks"
	}
	r.add("storage", set.Storage.Name+": "+disks, nil, OK)
	// A plain user need not hear that netns is for root.
	if warning := set.NetworkWarning(); warning == nil && os.Geteuid() == 0 {
		for _, reason := range set.Network.Passed {
			r.add("network", "", reason, Warn)
		}
	}
	r.add("network", set.Network.Name, set.NetworkWarning(), Warn)
}

func (r *report) addDaemon(ctx context.Context, cfg config.Config) {
	daemon := Find(ctx, cfg, false)
	if daemon == nil {
		r.add("daemon", "not running: it starts on first use", nil, OK)
		return
	}
	c, err := daemon.Client("")
	r.add("daemon", fmt.Sprintf("%s, pid %d", daemon.URL, daemon.Pid), err, Fail)
	if lacksKVMGroup(daemon.Pid) {
		r.add("daemon", "", errors.New("it was started before you joined the group of /dev/kvm, so it emulates: run `forkd stop --kill`, and the next one uses KVM"), Warn)
	}
	if err == nil {
		r.add("snapshot", label.DefaultTag+" is ready", checkDefault(ctx, c), Warn)
	}
}

// lacksKVMGroup reports whether a process lacks the group by which this one opens /dev/kvm.
func lacksKVMGroup(pid int) bool {
	var device unix.Stat_t
	own, _ := os.Getgroups()
	return os.Geteuid() != 0 && unix.Stat("/dev/kvm", &device) == nil && device.Mode&0o006 == 0 &&
		slices.Contains(own, int(device.Gid)) && !slices.Contains(host.ProcessGroups(pid), fmt.Sprint(device.Gid))
}

// nearestDir returns dir, or its nearest ancestor that exists.
func nearestDir(dir string) string {
	for !fsutil.Exists(dir) && dir != filepath.Dir(dir) {
		dir = filepath.Dir(dir)
	}
	return dir
}

func checkWritable(dir string) error {
	nearest := nearestDir(dir)
	if err := unix.Access(nearest+"/.", unix.W_OK|unix.X_OK); err != nil {
		return errdefs.Invalid.Errorf("cannot write to %s (%w): choose another data directory with --data-dir or FORKD_DATA_DIR", nearest, err)
	}
	return nil
}

// probe starts the backends in a scratch directory, so that a running daemon's are not disturbed.
func probe(ctx context.Context, cfg config.Config, inspect func(*backend.Set)) error {
	registry, err := newRegistry(cfg)
	if err != nil {
		return err
	}
	// On the data directory's file system if possible, since the storage backend reports on that.
	scratch, err := os.MkdirTemp(nearestDir(cfg.DataDir), ".forkd-probe-")
	if err != nil {
		if scratch, err = os.MkdirTemp("", "forkd-probe-"); err != nil {
			return err
		}
	}
	defer os.RemoveAll(scratch)
	registry.Config.DataDir = scratch
	set, err := registry.Start(ctx, nil)
	if err != nil {
		return err
	}
	defer set.Close()
	inspect(set)
	return nil
}
