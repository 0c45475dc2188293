package host

import (
	"fmt"
	"time"
)

// Emulator is QEMU's accelerator without KVM. Its CPUs take turns on one
// thread: in parallel, one can run stale code while the guest's kernel patches
// itself, and the kernel dies of a stray int3.
const Emulator = "tcg,thread=single"

func readTSC() uint64

// EmulatedKernelArgs are what a kernel under QEMU's emulation needs on this host.
func EmulatedKernelArgs() []string {
	return []string{
		// The guest reads the host's counter. Left to calibrate it on a busy host, it fails and hangs.
		fmt.Sprintf("tsc_early_khz=%d", tscKilohertz()),
		// These checks compare timers, which a busy host upsets too.
		"tsc=reliable", "no_timer_check",
		// An emulated CPU does not speculate.
		"mitigations=off",
		// QEMU 7's cmpxchg16b can leave a pointer in the flags, which kills the kernel's allocator.
		// 141 is CX16. This hides it from the kernel and from the guests of its KVM, and not from its programs.
		"clearcpuid=141",
	}
}

func tscKilohertz() uint64 {
	firstTime, firstCount := sampleTSC()
	time.Sleep(50 * time.Millisecond)
	lastTime, lastCount := sampleTSC()
	return uint64(float64(lastCount-firstCount) / lastTime.Sub(firstTime).Seconds() / 1000)
}

// sampleTSC pairs the counter with the clock, keeping the try that was least disturbed.
func sampleTSC() (at time.Time, count uint64) {
	tightest := ^uint64(0)
	for range 50 {
		before, now, after := readTSC(), time.Now(), readTSC()
		if after-before < tightest {
			tightest, at, count = after-before, now, before+(after-before)/2
		}
	}
	return at, count
}
