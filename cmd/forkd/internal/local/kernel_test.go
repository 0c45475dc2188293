package local

import (
	"fmt"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheDoctorGivesTheCommandForEachKernelSetting(t *testing.T) {
	const nothing = `^\[\]$`
	for _, test := range []struct {
		want   string
		change func(*kernelSettings)
	}{
		{nothing, func(*kernelSettings) {}},
		{nothing, func(k *kernelSettings) { k.mounts, k.release = "", "5.15.0-105-generic" }},
		{nothing, func(k *kernelSettings) { k.mounts, k.nxHugePages = "", "never" }},
		{`warn .*remount,favordynmods`, func(k *kernelSettings) { k.mounts = "" }},
		{`warn .*cgroup_favordynmods=true`, func(k *kernelSettings) { k.mounts, k.unified = "", false }},
		{`warn .*64 MiB.*size=2G /dev/shm`, func(k *kernelSettings) { k.sharedMemory = 64 << 20 }},
		{`warn .*sysctl kernel.yama`, func(k *kernelSettings) { k.ptraceScope = "2" }},
		{`fail .*sysctl kernel.yama`, func(k *kernelSettings) { k.ptraceScope, k.hypervisor, k.root = "2", "qemu", false }},
		{`fail .*in /etc/sysctl.d, and reboot`, func(k *kernelSettings) { k.ptraceScope, k.hypervisor = "3", "qemu" }},
	} {
		k := kernelSettings{
			release: "6.12.0-1-cloud-amd64", ptraceScope: "1", nxHugePages: "N", mounts: "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0",
			sharedMemory: 8 << 30, hypervisor: "firecracker", kvm: true, root: true, jailed: true, unified: true,
		}
		test.change(&k)
		var r report
		r.addKernel(k)
		require.Regexp(t, test.want, fmt.Sprint(slices.DeleteFunc(r, func(f Finding) bool { return f.Verdict == OK })))
	}
}
