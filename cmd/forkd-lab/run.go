package main

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/relay"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const bootTimeout = 5 * time.Minute

// furnish takes pairs of a device and the directory to mount it on.
const furnish = `set -e
chmod 666 /dev/kvm
for group in /sys/fs/cgroup /sys/fs/cgroup/workload; do
	for controller in $(cat $group/cgroup.controllers); do echo +$controller >$group/cgroup.subtree_control; done
done
while [ $# -gt 0 ]; do
	mkdir -p "$2"
	mount -o noinit_itable "$1" "$2"
	rmdir "$2/lost+found" 2>/dev/null || true
	shift 2
done`

// run returns the command's exit status, as a shell would report it.
func run(ctx context.Context, opts options) (int, error) {
	if opts.cpus < 1 || opts.memoryMiB < 512 {
		return 0, errors.New("the lab needs at least 1 of --cpus and 512 of --memory-mib")
	}
	shares, err := resolveShares(opts.shares)
	if err != nil {
		return 0, err
	}
	env, err := environment(opts.env)
	if err != nil {
		return 0, err
	}
	qemu, err := host.FindProgram(opts.config.QEMU, "qemu-system-x86_64")
	if err != nil {
		return 0, fmt.Errorf("%w: run `%s`", err, host.InstallCommand("qemu-system-x86"))
	}
	m := &machine{}
	// Not /tmp, which may be memory, or one of the shares.
	if m.dir, err = os.MkdirTemp("/var/tmp", "forkd-lab-"); err != nil {
		return 0, err
	}
	defer os.RemoveAll(m.dir)
	disks, err := m.assemble(ctx, opts, shares)
	if err != nil {
		return 0, err
	}
	if err := m.start(qemu, opts, disks); err != nil {
		return 0, err
	}
	defer m.stop()
	mounts := shares
	if opts.disk != "" {
		mounts = append(slices.Clip(shares), keptDir)
	}
	if err := m.prepare(ctx, mounts); err != nil {
		return 0, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go m.keepAwake(ctx)
	if opts.publish != "" {
		if err := m.publish(ctx, opts.publish); err != nil {
			return 0, fmt.Errorf("--publish: %w", err)
		}
	}
	// The machine is cut off first, so that nothing in it gets to tidy up.
	defer context.AfterFunc(ctx, m.stop)()
	return m.runCommand(context.WithoutCancel(ctx), opts.command, env, shares)
}

func environment(given []string) (map[string]string, error) {
	inherited := slices.DeleteFunc(os.Environ(), func(entry string) bool { return !strings.HasPrefix(entry, "FORKD_") })
	env := map[string]string{}
	for _, entry := range append(inherited, given...) {
		name, value, ok := strings.Cut(entry, "=")
		if !ok {
			return nil, fmt.Errorf("--env %q is not NAME=value", entry)
		}
		env[name] = value
	}
	return env, guest.CheckEnv(env)
}

func (m *machine) prepare(ctx context.Context, shares []string) error {
	ctx, cancel := context.WithTimeoutCause(ctx, bootTimeout, fmt.Errorf("the lab has not booted after %s", bootTimeout))
	defer cancel()
	if err := m.guest.AwaitBoot(ctx); err != nil {
		return err
	}
	if err := m.guest.Renew(ctx, guest.Identity{Hostname: "forkd-lab"}); err != nil {
		return err
	}
	args := []string{"sh", "-c", furnish, "sh"}
	for i, share := range shares {
		args = append(args, fmt.Sprintf("/dev/vd%c", 'c'+i), share)
	}
	exit, err := m.guest.Run(ctx, guest.Command{Args: args, Env: m.env}, passThrough)
	if err == nil && exit.GetCode() != 0 {
		err = fmt.Errorf("setting up the lab failed with status %d %s", exit.GetCode(), exit.GetFailure())
	}
	return err
}

var passThrough = guest.Sink{Live: true, Write: func(stream wire.Stream, data []byte) {
	out := os.Stdout
	if stream != wire.Stream_STREAM_STDOUT {
		out = os.Stderr
	}
	if _, err := out.Write(data); errors.Is(err, syscall.EPIPE) {
		_ = syscall.Kill(os.Getpid(), syscall.SIGHUP)
	}
}}

// runCommand keeps the working directory and the entries of PATH that are shared.
func (m *machine) runCommand(ctx context.Context, args []string, env map[string]string, shares []string) (int, error) {
	command := guest.Command{Args: args}
	if dir, err := os.Getwd(); err == nil && isShared(shares, dir) {
		command.Dir = dir
	}
	if _, given := env["PATH"]; !given {
		dirs := slices.DeleteFunc(filepath.SplitList(os.Getenv("PATH")), func(directory string) bool { return !isShared(shares, directory) })
		env["PATH"] = strings.Join(append(dirs, wire.DefaultPath), ":")
	}
	command.Env = guest.MergeEnv(m.env, env)
	exit, err := m.guest.Run(ctx, command, passThrough)
	if err != nil {
		return 0, err
	}
	if exit.GetFailure() != "" {
		note(exit.GetFailure())
	}
	return guest.ShellStatus(int(exit.GetCode())), nil
}

// publish passes connections on to the same port of the lab, until ctx ends.
func (m *machine) publish(ctx context.Context, text string) error {
	address, err := netip.ParseAddrPort(text)
	if err != nil || !address.Addr().IsLoopback() || address.Port() == 0 {
		return fmt.Errorf("%q is not a loopback address with a port, such as 127.0.0.1:8889", text)
	}
	listener, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(address))
	if err != nil {
		return err
	}
	go relay.Serve(ctx, listener, func(conn relay.Conn) {
		if tunnel, err := m.guest.Dial(ctx, address.Port()); err == nil {
			_ = relay.Join(ctx, conn, tunnel)
		} else {
			relay.Reset(conn)
		}
	})
	return nil
}
