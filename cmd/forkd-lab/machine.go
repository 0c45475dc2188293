package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
)

const (
	diskMiB       = 64 << 10
	channelSocket = "channel.sock"
	logFile       = "console.log"
	reportedLog   = 2000
	keptDir       = "/mnt/disk"
)

var labModules = []string{
	"virtio_blk", "virtio-rng", "overlay", "kvm-amd", "tun", "loop", "virtio_net",
	// For the network backend netns. Nothing in the lab loads a module on demand.
	"veth", "crc32c_generic", "nft_chain_nat", "nft_ct", "nft_masq", "nft_queue", "nft_redir", "nft_reject_ipv4",
	"nf_conntrack_netlink", "nfnetlink_queue",
}

// machine is the lab: forkd's own kernel, image and agent on an emulated CPU that can virtualise.
type machine struct {
	dir   string
	env   []string
	guest *guest.Client
	// stop ends QEMU and waits for that.
	stop func()
}

// assemble puts the machine's files into its directory, and returns the disks in their order.
func (m *machine) assemble(ctx context.Context, opts options, shares []string) (disks []string, err error) {
	agent, err := image.FindAgent(opts.config.Agent)
	if err != nil {
		return nil, err
	}
	images, err := image.Open(opts.config.DataDir)
	if err != nil {
		return nil, err
	}
	building := image.Options{Progress: note, DebianMirror: opts.config.DebianMirror}
	kernel, err := images.EnsureKernel(ctx, building)
	if err != nil {
		return nil, err
	}
	root, err := images.EnsurePythonImage(ctx, building)
	if err != nil {
		return nil, err
	}
	initramfs, err := images.Initramfs(ctx, kernel, agent, slices.Concat(labModules, opts.modules))
	if err != nil {
		return nil, err
	}
	m.env = root.Env
	errs := []error{image.FormatDisk(ctx, m.path("disk"), diskMiB)}
	for name, blob := range map[string]image.Digest{"kernel": kernel.ELF, "initramfs": initramfs, "image": root.Root} {
		errs = append(errs, os.Symlink(images.Path(blob), m.path(name)))
	}
	disks = []string{"image,readonly=on", "disk"}
	if opts.root != "" {
		disks[0], errs = "root,readonly=on", append(errs, m.convertRoot(opts.root))
	}
	for i, share := range shares {
		name := fmt.Sprint("share", i)
		disks, errs = append(disks, name), append(errs, packShare(ctx, share, m.path(name)))
	}
	if opts.disk != "" {
		disks, errs = append(disks, "kept"), append(errs, m.attachKept(ctx, opts.disk))
	}
	return disks, errors.Join(errs...)
}

func (m *machine) convertRoot(path string) error {
	archive, err := os.Open(path)
	if err != nil {
		return fmt.Errorf("--root: %w", err)
	}
	defer archive.Close()
	root, err := os.Create(m.path("root"))
	if err != nil {
		return err
	}
	return errors.Join(image.WriteExt4(archive, root), root.Close())
}

func (m *machine) attachKept(ctx context.Context, file string) error {
	path, err := filepath.Abs(file)
	if err == nil && !fsutil.Exists(path) {
		err = image.FormatDisk(ctx, path, diskMiB)
	}
	if err != nil {
		return fmt.Errorf("--disk: %w", err)
	}
	return os.Symlink(path, m.path("kept"))
}

func (m *machine) path(name string) string { return filepath.Join(m.dir, name) }

func (m *machine) start(qemu string, opts options, disks []string) error {
	kernelArgs := append([]string{"console=ttyS0", "quiet", "panic=-1", "nowatchdog", wire.SerialArgument}, host.EmulatedKernelArgs()...)
	args := []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-serial", "stdio",
		"-machine", "q35", "-accel", host.Emulator, "-cpu", "EPYC,+svm,+npt",
		"-smp", fmt.Sprint(opts.cpus), "-m", fmt.Sprint(opts.memoryMiB),
		"-kernel", "kernel", "-initrd", "initramfs", "-append", strings.Join(kernelArgs, " "),
		"-device", "virtio-rng-pci", "-device", "virtio-serial-pci",
		"-chardev", "socket,id=channel,fd=3,server=on,wait=off", "-device", "virtserialport,chardev=channel,nr=1,name=forkd",
	}
	for i, disk := range disks {
		// What the lab has written outlives it in the host's cache, so nothing need be flushed.
		args = append(args, "-drive", fmt.Sprintf("if=none,id=d%d,format=raw,cache=unsafe,file.locking=off,file=%s", i, disk),
			"-device", fmt.Sprint("virtio-blk-pci,drive=d", i))
	}
	network, err := networkArgs(opts.reach)
	if err != nil {
		return err
	}
	channel, err := fsutil.ListenUnix(m.path(channelSocket))
	if err != nil {
		return err
	}
	defer channel.Close()
	log, err := os.Create(m.path(logFile))
	if err != nil {
		return err
	}
	defer log.Close()
	cmd := exec.Command(qemu, append(args, network...)...)
	cmd.Dir, cmd.Stdout, cmd.Stderr, cmd.ExtraFiles = m.dir, log, log, []*os.File{channel}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return err
	}
	m.guest = guest.Connect(m.path(channelSocket), false)
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_ = cmd.Wait()
		console, _ := os.ReadFile(m.path(logFile))
		m.guest.Close(fmt.Errorf("the lab's machine stopped (%s); its console ends:\n%s", cmd.ProcessState, console[max(0, len(console)-reportedLog):]))
	}()
	m.stop = func() {
		_ = cmd.Process.Kill()
		<-ended
	}
	return nil
}

// keepAwake gives the lab an interrupt each second. While it runs guests of its own, QEMU can forget that its timer's
// interrupt is pending. That timer fires once, so the lab would sleep until the next interrupt of any other kind.
func (m *machine) keepAwake(ctx context.Context) {
	for ctxutil.Sleep(ctx, time.Second) == nil {
		pinging, cancel := context.WithTimeout(ctx, time.Second)
		_, _ = m.guest.Ping(pinging) // sending it is all that counts
		cancel()
	}
}
