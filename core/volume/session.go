package volume

import (
	"context"
	"log/slog"
	"maps"
	"os"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// retryDelay follows a failed exchange, so that a broken guest cannot make the host spin.
	retryDelay = 500 * time.Millisecond
	// drainTimeout is how long a capture waits for a guest to take its answers.
	drainTimeout = time.Minute
)

// Sandbox is what the volumes must know of a sandbox.
type Sandbox struct {
	ID     string
	Epoch  uint64
	Mounts []Mount
	// Guest is nil unless it runs.
	Guest *guest.Client
	// Failed means that its programs are gone, and their locks too.
	Failed bool
}

// session is the host's side of one sandbox's mounts, from one rewind of its guest to the next.
// Its grants, journal and answers belong to the pump while that runs.
type session struct {
	Sandbox
	manager *Manager
	grants  map[uint64]*grant
	journal *journal
	// answers may not have reached the guest.
	answers []*wire.VolumeAnswer
	// stop ends the pump, and waits for that.
	stop func()
}

// Follow is told of each change to a sandbox that has mounts. Like End and Drain, it must not overlap another call for the same one.
func (m *Manager) Follow(sandbox Sandbox) {
	s := m.session(sandbox.ID)
	if s == nil {
		s = m.newSession(sandbox)
	} else if s.Guest == sandbox.Guest && s.Failed == sandbox.Failed {
		return
	}
	s.stop()
	if s.journal.Epoch != sandbox.Epoch || sandbox.Failed {
		s.journal.Epoch = sandbox.Epoch
		s.reset(0)
	}
	s.Sandbox = sandbox
	s.start()
}

func (m *Manager) session(id string) *session {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sessions[id]
}

func (m *Manager) newSession(sandbox Sandbox) *session {
	s := &session{Sandbox: sandbox, manager: m, grants: map[uint64]*grant{}, stop: func() {}}
	for _, mount := range sandbox.Mounts {
		if g, err := m.newGrant(sandbox.ID, mount); err != nil {
			slog.Error("a sandbox runs without one of its volumes", "sandbox", sandbox.ID, "path", mount.Path, "error", err)
		} else {
			s.grants[mount.key()] = g
		}
	}
	s.recover(m.path(journalsDir, sandbox.ID))
	m.mu.Lock()
	defer m.mu.Unlock()
	m.sessions[sandbox.ID] = s
	return s
}

// Start lets the guests' calls in.
func (m *Manager) Start() error {
	defer close(m.started)
	return sweep(m.path(journalsDir), func(id string) bool { return m.session(id) != nil })
}

// End lets go of the mounts of a sandbox that is gone.
func (m *Manager) End(id string) {
	if s := m.session(id); s != nil {
		s.close()
		_ = os.Remove(s.journal.path)
	}
}

// Close leaves the guests' calls waiting for the next daemon.
func (m *Manager) Close() {
	m.mu.Lock()
	sessions := slices.Collect(maps.Values(m.sessions))
	m.mu.Unlock()
	// All stop first, or one could take a lock that another still has.
	for _, s := range sessions {
		s.stop()
	}
	for _, s := range sessions {
		s.close()
	}
}

func (s *session) close() {
	s.stop()
	for _, g := range s.grants {
		g.close()
		s.manager.release(g.directory)
	}
	s.journal.file.Close() // harmless if it was never opened
	s.manager.mu.Lock()
	defer s.manager.mu.Unlock()
	delete(s.manager.sessions, s.ID)
}

// Drain readies a sandbox for a capture: until resume is called, each of its calls is either
// answered or not begun. A child would otherwise make again a call that was carried out.
func (m *Manager) Drain(ctx context.Context, id string) (resume func(), err error) {
	s := m.session(id)
	if s == nil || s.Guest == nil {
		return func() {}, nil
	}
	ctx, cancel := context.WithTimeoutCause(ctx, drainTimeout, errdefs.Unavailable.Errorf("the guest has not finished its calls to its volumes in %s", drainTimeout))
	defer cancel()
	if err := s.Guest.FlushVolumes(ctx); err != nil {
		return nil, err
	}
	if s.stop(); len(s.answers) > 0 {
		if _, err := s.Guest.Exchange(ctx, s.answers, false); err != nil {
			s.start()
			return nil, err
		}
		s.answers = nil
	}
	return s.start, nil
}

func (s *session) start() {
	if s.Guest == nil {
		return
	}
	ctx, cancel := context.WithCancel(context.Background())
	stopped := make(chan struct{})
	s.stop = func() { cancel(); <-stopped }
	go func() {
		defer close(stopped)
		select {
		case <-s.manager.started:
			s.pump(ctx)
		case <-ctx.Done():
		}
	}()
}

// pump has one exchange under way at a time, and that carries all the answers so far.
// So no call that it is given has been carried out before.
func (s *session) pump(ctx context.Context) {
	for idle := 0; ctx.Err() == nil; {
		calls, err := s.Guest.Exchange(ctx, s.answers, true)
		if err == nil {
			s.serve(calls)
		}
		// An empty reply is rare from a guest that is in order.
		if idle++; len(calls.GetCalls()) > 0 {
			idle = 0
		} else if (err != nil || idle > 2) && ctxutil.Sleep(ctx, retryDelay) == nil {
			// The guest's agent, or its file system, may have been killed.
			_ = MountIn(ctx, s.Guest, s.Mounts, true)
		}
	}
}

func (s *session) serve(calls *wire.VolumeCalls) {
	if calls.GetServer() != s.journal.Server {
		s.reset(calls.GetServer())
	}
	s.answers, s.journal.Done = nil, nil
	left := 2 * wire.MaxVolumeData
	for _, call := range calls.GetCalls() {
		answer := s.answer(call)
		s.answers = append(s.answers, answer)
		if left -= len(answer.GetData()); left <= 0 {
			break // the others come again
		}
	}
}

// reset is for a guest that knows nothing of the handles and locks so far.
func (s *session) reset(server uint64) {
	for _, g := range s.grants {
		g.closeHandles()
	}
	s.answers, s.journal.Server, s.journal.Done, s.journal.Begun = nil, server, nil, nil
	s.note()
}
