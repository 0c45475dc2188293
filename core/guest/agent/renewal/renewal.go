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
		_ = ps.each(func(*process) error { return nil }) // Renew meets the same errors
	}
}

// each visits every process, once what is known of it is up to date.
func (ps *Processes) each(visit func(*process) error) (failures error) {
	note := func(pid int, err error) {
		if err != nil && !hasEnded(err) {
			failures = errors.Join(failures, fmt.Errorf("process %d: %w", pid, err))
		}
	}
	var alive []*process
	update := func(p *process) {
		err := p.update()
		if hasEnded(err) {
			p.close()
			return
		} else if err == nil {
			err = visit(p)
		}
		note(p.pid, err)
		alive = append(alive, p)
	}
	for _, p := range ps.known {
		update(p)
	}
	if !accountFor(alive, ps.Threads()) {
		for _, pid := range ps.List() {
			if slices.ContainsFunc(alive, func(p *process) bool { return p.pid == pid }) {
				continue
			}
			p, err := openProcess(pid)
			if note(pid, err); err == nil {
				update(p)
			}
		}
	}
	ps.known = alive
	return failures
}

// accountFor reports whether the processes have that many threads, so that there is no other process.
func accountFor(processes []*process, threads int) bool {
	if threads == len(processes) {
		return true
	}
	for _, p := range processes {
		threads -= p.threads()
	}
	return threads == 0
}

func hasEnded(err error) bool {
	return err != nil && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH))
}
