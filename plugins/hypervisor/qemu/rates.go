package qemu

import (
	"fmt"
	"strings"

	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// limitDisk puts a throttle between the private disk and its device. The device's state does not hold it.
func limitDisk(args []string, rates vmm.Rates) []string {
	if rates.DiskBytes == 0 && rates.DiskOperations == 0 {
		return args
	}
	for i, arg := range args {
		args[i] = strings.Replace(arg, "virtio-blk-device,drive=disk", "virtio-blk-device,drive=throttled", 1)
	}
	return append(args,
		"-object", fmt.Sprintf(`{"qom-type":"throttle-group","id":"rates","limits":{"bps-total":%d,"iops-total":%d}}`, rates.DiskBytes, rates.DiskOperations),
		"-blockdev", "driver=throttle,node-name=throttled,throttle-group=rates,file=disk")
}
