// Command forkd-lab runs a command inside an emulated machine that has a working
// /dev/kvm and cgroup v2. It is how Firecracker is tested on hosts that lack them.
package main

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"runtime"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/core/base/version"
	"github.com/forkd/forkd/core/config"
)

// exitLab is the status when the lab itself fails, as docker and timeout have it.
const exitLab = 125

type options struct {
	shares, env, modules []string
	reach                []string
	root, disk, publish  string
	cpus, memoryMiB      int
	command              []string
	config               config.Config
}

func main() {
	// QEMU is told to die with the thread that starts it.
	runtime.LockOSThread()
	os.Exit(execute())
}

func execute() (status int) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A closed pipe must not skip the clean-up, and a closed socket of --publish must not end the lab.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	var opts options
	cmd := &cobra.Command{
		Use:   "forkd-lab [--share DIR]... -- COMMAND...",
		Short: "Run a command in an emulated machine with a working /dev/kvm and cgroup v2",
		Long: "Run a command in an emulated machine with a working /dev/kvm and cgroup v2, and no network.\n" +
			"Each shared directory is copied to the same path; changes to it are discarded.\n" +
			"The lab ends as in a power cut, when the command ends or at a signal.",
		Version: version.Version, Args: cobra.MinimumNArgs(1), SilenceErrors: true, SilenceUsage: true,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if opts.config, err = config.Load("", cmd.Flags()); err != nil {
				return err
			}
			opts.command = args
			status, err = run(ctx, opts)
			return err
		},
	}
	flags := cmd.Flags()
	flags.SetInterspersed(false)
	flags.StringArrayVar(&opts.shares, "share", nil, "copy this directory into the lab")
	flags.StringVar(&opts.root, "root", "", "boot this tar of a root file system, in place of the default image")
	flags.StringVar(&opts.disk, "disk", "", "mount the ext4 image FILE, which is made if need be, on "+keptDir+", and keep its changes")
	flags.StringVar(&opts.publish, "publish", "", "pass connections to this loopback ADDRESS:PORT on to the same port in the lab")
	flags.StringArrayVar(&opts.reach, "reach", nil, "give the lab an eth0, on which `192.0.2.X:PORT=127.0.0.1:PORT` leads to that port of the host")
	flags.StringArrayVarP(&opts.env, "env", "e", nil, "set NAME=value; FORKD_* variables are passed on anyway")
	flags.StringArrayVar(&opts.modules, "module", nil, "load this kernel module too")
	flags.IntVar(&opts.cpus, "cpus", 1, "CPUs, which take turns on one of the host's")
	flags.IntVar(&opts.memoryMiB, "memory-mib", 4096, "memory")
	flags.String("data-dir", "", "data directory that has the kernel and the image (FORKD_DATA_DIR)")
	if err := cmd.Execute(); err != nil {
		note(err.Error())
		return exitLab
	}
	return status
}

func note(line string) { fmt.Fprintln(os.Stderr, "forkd-lab:", line) }
