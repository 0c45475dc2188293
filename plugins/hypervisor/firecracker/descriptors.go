package firecracker

import (
	"os"
	"syscall"
)

const (
	// maxDescriptors is what Firecracker's own jailer allows.
	maxDescriptors  = 2048
	limitedVariable = "FORKD_DESCRIPTORS_LIMITED"
)

// LimitDescriptors gives this process's children a soft RLIMIT_NOFILE of 2,048. Firecracker grows its table of descriptors
// to that limit as it starts, which under systemd or in a pod is 8 MiB.
//
// Go raises a program's own limit, and gives children the one that the program began with. So this starts the program
// again, and must be called before it has done anything else.
func LimitDescriptors() {
	var limit syscall.Rlimit
	self, err := os.Executable()
	if err != nil || os.Getenv(limitedVariable) != "" || syscall.Getrlimit(syscall.RLIMIT_NOFILE, &limit) != nil || limit.Max <= maxDescriptors {
		return
	}
	if syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: maxDescriptors, Max: limit.Max}) == nil {
		_ = syscall.Exec(self, os.Args, append(os.Environ(), limitedVariable+"=1"))
		_ = syscall.Setrlimit(syscall.RLIMIT_NOFILE, &limit)
	}
}
