package vmm

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// enterGroups has a process start in its cgroup v2, and returns the step that
// moves it into those of v1. It has no guest until after that step.
func enterGroups(dirs []string, attr *syscall.SysProcAttr) (started func(pid int) error, release func(), err error) {
	var legacy []string
	release = func() {}
	for _, dir := range dirs {
		var system unix.Statfs_t
		if err := unix.Statfs(dir, &system); err != nil {
			return nil, nil, fmt.Errorf("the cgroup %s: %w", dir, err)
		} else if system.Type != unix.CGROUP2_SUPER_MAGIC || attr.UseCgroupFD {
			legacy = append(legacy, dir)
			continue
		}
		if attr.CgroupFD, err = unix.Open(dir, unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
			return nil, nil, fmt.Errorf("the cgroup %s: %w", dir, err)
		}
		attr.UseCgroupFD, release = true, func() { unix.Close(attr.CgroupFD) }
	}
	return func(pid int) error {
		for _, dir := range legacy {
			if err := os.WriteFile(filepath.Join(dir, "cgroup.procs"), []byte(strconv.Itoa(pid)), 0); err != nil {
				return err
			}
		}
		return nil
	}, release, nil
}
