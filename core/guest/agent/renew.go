package agent

import (
	"bytes"
	"errors"
	"log"
	"os"
	"slices"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/renewal"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// renewalPatience is for a process whose memory is locked by a call to a volume, which is served only after Renew.
	renewalPatience = 10 * time.Second
	// slowJob is long enough that an inspection after it adds little, even in a child that has never run one.
	slowJob = 250 * time.Millisecond
)

// workloadProcesses are those of all commands and code.
func workloadProcesses() *renewal.Processes {
	current, _ := unix.Open(workloadDir+"/pids.current", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return &renewal.Processes{List: cgroup(workloadDir).pids, Threads: func() int {
		var text [16]byte
		n, err := unix.Pread(current, text[:], 0)
		if err != nil {
			return -1
		}
		count, _ := strconv.Atoi(string(bytes.TrimSuffix(text[:n], []byte("\n"))))
		return count
	}}
}

// isPlain is true of a template in which only the interpreter runs, and whose /etc/hosts is still the agent's.
// Until its next job it then has no journal and no other file that names it.
func (s *server) isPlain() bool {
	_, replaced := os.Readlink("/etc/hosts")
	interpreter := int(s.interpreter.describe().GetInterpreterPid())
	return replaced == nil && !slices.ContainsFunc(cgroup(workloadDir).pids(), func(pid int) bool { return pid != interpreter })
}

// renewProcesses needs the kernel's randomness to be renewed first.
func (s *server) renewProcesses(request *wire.Renew) {
	if request.GetHostname() == "" { // it is leaving the pool, and was renewed as it entered
		return
	}
	renew := func() {
		if err := s.running.Renew(); err != nil {
			log.Printf("renewing the running processes: %v", err)
		}
		if err := s.connections.Reset(); err != nil {
			log.Printf("resetting the connections that were open: %v", err)
		}
	}
	if s.volumes.running() == nil {
		renew()
	} else {
		done := make(chan struct{})
		go func() { renew(); close(done) }()
		select {
		case <-done:
		case <-time.After(renewalPatience):
		}
	}
	switch {
	case request.GetKeepJobs():
	case request.GetHostname() == bootHostname:
		s.interpreter.renew(renewTemplate)
	case request.GetReseed():
		s.interpreter.renew(renewAll)
	default:
		s.interpreter.renew(renewKeepSeeds)
	}
}

// inspectAfter spares each child the search: a snapshot follows a Sync, and may follow any job.
func (s *server) inspectAfter(request *wire.Request, reply *wire.Reply) {
	if s.running != nil && (request.GetSync() != nil || reply.GetOutput().GetExit().GetDurationMicros() > slowJob.Microseconds()) {
		go s.running.Inspect()
	}
}

// freeze is for a guest that only shows a snapshot's files. Its source may have written on through its mappings.
func (s *server) freeze() error {
	err := writeSetting(workloadDir, "cgroup.freeze", 1)
	s.volumes.drop() // first, since a call to one may hold the lock of a process's memory
	return errors.Join(err, s.running.MarkFiles())
}
