// Package renewal does to the guest's running processes what they need after a fork of the whole machine,
// which they cannot notice: they keep their pids, their threads and their page tables.
//
// It runs in every new child, where each kind of system call is slow at first. So it remembers what it has
// learnt, children inherit that, and they check it through descriptors that are open already.
package renewal

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// Processes is a set of running processes.
type Processes struct {
	// List returns their pids.
	List func() []int
	// Threads counts all their threads, far faster than List lists them.
	Threads func() int

	mu    sync.Mutex
	known []*process
}

// Renew makes their cryptographic generators reseed from the kernel before the next use,
// and marks the files that they can change without a trace.
func (ps *Processes) Renew() error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.each(func(p *process) error { return errors.Join(p.expireOpenSSL(), p.wipePages(), p.markSharedFiles()) })
}

// MarkFiles is the part of Renew that concerns files.
func (ps *Processes) MarkFiles() error {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.each((*process).markSharedFiles)
}

// Inspect does the searching of Renew ahead of time, so that the children of a later fork need not.
func (ps *Processes) Inspect() {
	if ps.mu.TryLock() {
		defer ps.mu.Unlock()
		_ = ps.each(func(p *process) error { p.findOpenSSL(); return p.findWipedPages() }) // Renew meets the same errors
	}
}

func (ps *Processes) each(visit func(*process) error) (failures error) {
	note := func(pid int, err error) {
		if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ESRCH) { // it has ended
			failures = errors.Join(failures, fmt.Errorf("process %d: %w", pid, err))
		}
	}
	threads := 0
	ps.known = slices.DeleteFunc(ps.known, func(p *process) bool {
		count := p.threads()
		if threads += count; count == 0 {
			p.close()
		}
		return count == 0
	})
	if threads != ps.Threads() {
		for _, pid := range ps.List() {
			if slices.ContainsFunc(ps.known, func(p *process) bool { return p.pid == pid }) {
				continue
			}
			p, err := openProcess(pid)
			if note(pid, err); err == nil {
				ps.known = append(ps.known, p)
			}
		}
	}
	for _, p := range ps.known {
		err := p.refresh()
		if err == nil {
			err = visit(p)
		}
		note(p.pid, err)
	}
	return failures
}
