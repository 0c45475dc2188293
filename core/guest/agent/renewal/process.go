package renewal

import (
	"bytes"
	"errors"
	"slices"
	"strconv"

	"golang.org/x/sys/unix"
)

// process is a running process, with what was learnt from the last reading of its mappings.
type process struct {
	pid int
	// These descriptors of /proc/PID stay with the process, even if its pid is used again.
	statm, task int

	// cpuTime is how long it had run when it was last looked at.
	cpuTime unix.Timespec
	// fixedPages counts the mapped pages that are no private data. Loading a library or mapping a file changes it.
	fixedPages int
	modules    []*module
	shared     []*sharedFile

	// lonePages says of each mapping of one page whether a fork wipes it, as of when totalPages was lonePagesAt.
	lonePages               map[address]bool
	totalPages, lonePagesAt int
}

func openProcess(pid int) (*process, error) {
	p := &process{pid: pid, cpuTime: unix.Timespec{Sec: -1}}
	var statmErr, taskErr error
	p.statm, statmErr = unix.Open(p.path("statm"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	p.task, taskErr = unix.Open(p.path("task"), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err := errors.Join(statmErr, taskErr); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func (p *process) close() {
	unix.Close(p.statm)
	unix.Close(p.task)
}

func (p *process) path(name string) string { return "/proc/" + strconv.Itoa(p.pid) + "/" + name }

// threads is 0 once the process is gone.
func (p *process) threads() int {
	var task unix.Stat_t
	if unix.Fstat(p.task, &task) != nil {
		return 0
	}
	return max(int(task.Nlink)-2, 0)
}

// update has nothing to do for a process that has not run, which is how a built snapshot has most.
func (p *process) update() error {
	const schedulerClock = 2 // the kernel's CPUCLOCK_SCHED
	var cpuTime unix.Timespec
	if unix.ClockGettime(int32(^p.pid<<3|schedulerClock), &cpuTime) != nil {
		return unix.ESRCH
	} else if cpuTime == p.cpuTime {
		return nil
	}
	if err := p.refresh(); err != nil {
		return err
	}
	p.findOpenSSL()
	err := p.findWipedPages()
	if err == nil {
		p.cpuTime = cpuTime
	}
	return err
}

// refresh reads the mappings, which is slow, only if they may have changed.
func (p *process) refresh() error {
	var buffer [128]byte
	n, err := unix.Pread(p.statm, buffer[:], 0)
	if err != nil {
		return err
	}
	var pages [6]int // the first is the total, and the last the private data
	for i, rest := 0, buffer[:n]; i < len(pages); i++ {
		var field []byte
		field, rest, _ = bytes.Cut(rest, []byte(" "))
		pages[i], _ = strconv.Atoi(string(field))
	}
	p.totalPages = pages[0]
	fixedPages := pages[0] - pages[5]
	if fixedPages == p.fixedPages && p.isStillMapped() {
		return nil
	}
	mappings, err := p.mappings("maps")
	if err != nil {
		return err
	}
	p.fixedPages = fixedPages
	p.modules, p.shared = p.findModules(mappings), p.findSharedFiles(mappings)
	return nil
}

// isStillMapped notices a mapping that has given way to another of the same size, and an exec of the same program.
func (p *process) isStillMapped() bool {
	return !slices.ContainsFunc(p.shared, func(file *sharedFile) bool { return !file.refresh() }) &&
		!slices.ContainsFunc(p.modules, func(m *module) bool { return m.openSSL != nil && !p.startsWithELF(m.base) })
}
