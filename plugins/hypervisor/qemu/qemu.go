// Package qemu is the hypervisor that runs everywhere: QEMU's microvm machine,
// on KVM if the host has it and otherwise emulated.
package qemu

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/plugin/memory"
	"github.com/forkd/forkd/core/plugin/network"
	"github.com/forkd/forkd/plugins/hypervisor/internal/jail"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

type driver struct {
	program      string
	kvm, yama    bool
	emulatedArgs func() []string
	// lastLoaded is a device state that QEMU has accepted.
	lastLoaded atomic.Pointer[[]byte]
}

// New returns the backend. The setting "path" names the program.
func New(env plugin.Env) hypervisor.HypervisorServer {
	return vmm.NewServer(env, &driver{program: env.Settings["path"], emulatedArgs: sync.OnceValue(host.EmulatedKernelArgs)})
}

var versionPattern = regexp.MustCompile(`version ((\d+)\.(\d+)\.\d+)`)

func (d *driver) Probe() (*hypervisor.Info, error) {
	var err error
	if d.program, err = host.FindProgram(d.program, "qemu-system-x86_64"); err != nil {
		return nil, errdefs.NotFound.Errorf("%w: run `%s`", err, host.InstallCommand("qemu-system-x86"))
	}
	noKVM := host.CheckKVM()
	d.kvm, d.yama = noKVM == nil, onlyAncestorsTrace()
	info, err := d.describe()
	if err == nil && !d.kvm {
		info.Note = noKVM.Error()
	}
	return info, err
}

func (d *driver) StateFormat() (string, error) {
	info, err := d.describe()
	return info.GetStateFormat(), err
}

func (d *driver) describe() (*hypervisor.Info, error) {
	output, err := exec.Command(d.program, "--version").Output()
	version := versionPattern.FindStringSubmatch(string(output))
	if version == nil {
		return nil, errdefs.Unsupported.Errorf("%s does not report a QEMU version: %w", d.program, errors.Join(err, fmt.Errorf("it printed %.80q", output)))
	}
	major, _ := strconv.Atoi(version[2])
	minor, _ := strconv.Atoi(version[3])
	if major < 6 {
		return nil, errdefs.Unsupported.Errorf("%s is QEMU %s, and forkd needs 6.0 or later", d.program, version[1])
	}
	info := &hypervisor.Info{
		Version:     version[1],
		Isolation:   hypervisor.Isolation_ISOLATION_KVM,
		StateFormat: fmt.Sprintf("QEMU %s.%s on KVM", version[2], version[3]),
		Patches:     true,
		Cgroups:     true,
		DiskRates:   true,
		Cpu:         host.CPUModel(),
		SourceKinds: []memory.SourceKind{memory.SourceKind_SOURCE_KIND_FILE},
		LinkKinds:   linkKinds(major, minor),
	}
	if !d.kvm {
		info.Isolation, info.StateFormat = hypervisor.Isolation_ISOLATION_EMULATED, fmt.Sprintf("QEMU %s.%s emulated", version[2], version[3])
	}
	return info, nil
}

func (d *driver) Jail() jail.Contents {
	contents := jail.Contents{Program: d.program, Data: []string{"/usr/share", filepath.Join(jail.Prefix(d.program), "share/qemu")}}
	if d.kvm {
		contents.Devices = []string{"/dev/kvm"}
	}
	return contents
}

func (*driver) Channel() hypervisor.ChannelKind { return hypervisor.ChannelKind_CHANNEL_KIND_STREAM }

// Launch starts nothing: QEMU takes the whole machine on its command line.
func (*driver) Launch(context.Context, *vmm.VMM) error { return nil }

// Boot maps a file of holes privately, so that a capture finds a booted guest's pages as it does a child's.
func (d *driver) Boot(ctx context.Context, v *vmm.VMM, request *hypervisor.BootRequest) error {
	size := request.GetMachine().GetMemoryMib() << 20
	if err := layer.Create(v.Path(vmm.MemoryFile), size, func(*os.File) error { return nil }); err != nil {
		return err
	}
	kernelArgs := slices.Concat(request.GetKernelArgs(), []string{"reboot=t", "pci=off", wire.SerialArgument})
	if !d.kvm {
		kernelArgs = append(kernelArgs, d.emulatedArgs()...)
		// Translated code is kept by its address, so a program at a random one is translated anew at each start.
		kernelArgs = append(kernelArgs, "norandmaps")
	}
	err := d.start(v, request.GetMachine(), vmm.Command{
		Args:  []string{"-S", "-kernel", vmm.KernelFile, "-initrd", vmm.InitramfsFile, "-append", strings.Join(kernelArgs, " ")},
		Files: []string{vmm.KernelFile, vmm.InitramfsFile},
	})
	if err != nil {
		return err
	}
	return withMonitor(ctx, v, func(m *monitor) error {
		// QEMU's PIT ticks from the start, and Linux leaves it alone unless it uses it. That would wake
		// each idle child 36 times a second. This puts it in one-shot mode, which snapshots keep.
		if err := m.execute("human-monitor-command", map[string]any{"command-line": "o /b 0x43 0x30"}, nil); err != nil {
			return err
		}
		d.admitSuccessors(v.Pid())
		return m.execute("cont", nil, nil)
	})
}

// start adds to the command what every QEMU has, and closes its files. QEMU gets its sockets ready-made, so that nobody polls for them.
func (d *driver) start(v *vmm.VMM, machine *hypervisor.Machine, command vmm.Command) error {
	control, controlErr := v.Listen(vmm.ControlSocket)
	channel, channelErr := v.Listen(vmm.ChannelSocket)
	console, consoleErr := v.OpenLog()
	netdev, files, linkErr := netdevFor(v, append([]*os.File{control, channel, console}, command.Inherited...))
	err := errors.Join(controlErr, channelErr, consoleErr, linkErr)
	if err == nil {
		command.Args = append(limitDisk(d.commandLine(machine, netdev), v.Rates), command.Args...)
		command.Inherited, command.InheritsTap = files, v.Link.Kind == network.LinkKind_LINK_KIND_TAP
		command.Files, command.OpensMemoryToWrite = append(command.Files, vmm.ImageFile, vmm.DiskFile), true
		err = v.Start(command)
	}
	for _, file := range files {
		file.Close()
	}
	return err
}

func (d *driver) commandLine(machine *hypervisor.Machine, netdev string) []string {
	// The cache of translated code costs only what is used of it, and bash with git overflows half of this.
	// Without arat an idle guest burns a twelfth of a core; on an older CPU, OpenBLAS dies.
	accelerator, cpu := host.Emulator+",tb-size=64", "Nehalem-v1,+rdrand,+arat"
	if d.kvm {
		accelerator, cpu = "kvm", "host"
	}
	return []string{
		d.program, "-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny",
		// With merging on, the host's KSM would share pages between sandboxes.
		"-machine", "microvm,memory-backend=ram,suppress-vmdesc=on,mem-merge=off",
		"-accel", accelerator, "-cpu", cpu,
		"-smp", fmt.Sprint(machine.GetVcpus()),
		"-m", fmt.Sprint(machine.GetMemoryMib()),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%dM,mem-path=%s,share=off", machine.GetMemoryMib(), vmm.MemoryFile),
		"-chardev", "socket,id=control,fd=3,server=on,wait=off", "-mon", "chardev=control,mode=control",
		"-add-fd", "fd=5,set=1", "-chardev", "file,id=console,path=/dev/fdset/1,append=on", "-serial", "chardev:console",
		"-blockdev", "driver=file,node-name=image,read-only=on,locking=off,filename=" + vmm.ImageFile,
		"-device", "virtio-blk-device,drive=image",
		"-blockdev", "driver=file,node-name=disk,locking=off,filename=" + vmm.DiskFile,
		// Without a geometry, QEMU reads the disk to guess one. Linux uses none.
		"-device", "virtio-blk-device,drive=disk,werror=report,cyls=16383,heads=16,secs=63",
		"-netdev", netdev + ",id=link",
		// A restored guest need not announce itself: its link is its own.
		"-device", "virtio-net-device,netdev=link,guest_announce=off,mac=" + machine.GetMac(),
		"-device", "virtio-rng-device",
		"-chardev", "socket,id=channel,fd=4,server=on,wait=off",
		"-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=channel,nr=1,name=forkd",
	}
}

// limitDisk puts a throttle between the private disk and its device. The device's state does not hold it.
func limitDisk(args []string, rates *hypervisor.Rates) []string {
	if rates.GetDiskBytes() == 0 && rates.GetDiskOperations() == 0 {
		return args
	}
	for i, arg := range args {
		args[i] = strings.Replace(arg, "virtio-blk-device,drive=disk", "virtio-blk-device,drive=throttled", 1)
	}
	return append(args,
		"-object", fmt.Sprintf(`{"qom-type":"throttle-group","id":"rates","limits":{"bps-total":%d,"iops-total":%d}}`, rates.GetDiskBytes(), rates.GetDiskOperations()),
		"-blockdev", "driver=throttle,node-name=throttled,throttle-group=rates,file=disk")
}
