package firecracker

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/host"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

const filterProbeTimeout = 30 * time.Second

// filterWarning is empty if this build has a seccomp filter. No flag tells, so it starts one and asks the kernel.
func (d *driver) filterWarning() string {
	switch filtered, err := d.installsFilter(); {
	case err != nil:
		return fmt.Sprintf("cannot tell whether %s has a seccomp filter: %v", d.program, err)
	case !filtered:
		return d.program + " has no seccomp filter of its own, as GNU and debug builds have none: use the official static build, which `forkd setup` fetches"
	}
	return ""
}

func (d *driver) installsFilter() (bool, error) {
	dir, err := os.MkdirTemp(d.scratch, ".probe-")
	if err != nil {
		return false, err
	}
	defer os.RemoveAll(dir)
	ctx, cancel := context.WithTimeout(context.Background(), filterProbeTimeout)
	defer cancel()
	command := exec.CommandContext(ctx, d.program, d.commandLine()[1:]...)
	command.Dir, command.SysProcAttr = dir, &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	if err := command.Start(); err != nil {
		return false, err
	}
	ended := make(chan struct{})
	go func() {
		_ = command.Wait()
		close(ended)
	}()
	defer func() { cancel(); <-ended }()
	// The thread that answers installs its filter first.
	err = withAPIAt(filepath.Join(dir, vmm.ControlSocket), ended, func(a api) error { return a.send(ctx, http.MethodGet, "/", nil, nil) })
	return host.SeccompFilters(command.Process.Pid) > host.SeccompFilters(os.Getpid()), err
}
