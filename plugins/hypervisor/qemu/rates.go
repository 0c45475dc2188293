package qemu

import (
	"fmt"
	"strings"

	"github.com/forkd/forkd/core/plugin/hypervisor"
)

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
