package vmm

import (
	"errors"
	"fmt"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
)

// startOnce refuses to repeat a start that the plugin's death cut short. That may have
// left a process, and its guest may have written to the disk that a second would start from.
func (v *VMM) startOnce(start func() error) error {
	if err := v.checkStarted(); err != nil {
		return err
	}
	v.Starting = true
	err := v.save()
	if err == nil {
		err = start()
	}
	v.Starting = false
	return errors.Join(err, v.save())
}

func (v *VMM) checkStarted() error {
	if v.Starting {
		return errdefs.Unavailable.Errorf("the hypervisor plugin ended while it was starting this VMM")
	}
	return nil
}

// findUnrecorded is for a plugin that died between a fork and its record. Only the
// VMM leads a session and has this very log as its standard output.
func (v *VMM) findUnrecorded() {
	log, err := os.Stat(v.Path(hypervisor.LogName))
	if err != nil || v.Process != (identity{}) {
		return
	}
	names, _ := fsutil.Names("/proc")
	for _, name := range names {
		pid, _ := strconv.Atoi(name)
		if session, err := unix.Getsid(pid); err != nil || pid == 0 || session != pid {
			continue
		}
		found, _ := identify(pid)
		if output, err := os.Stat(fmt.Sprintf("/proc/%d/fd/1", pid)); err == nil && os.SameFile(output, log) {
			v.Process = found
			return
		}
	}
}
