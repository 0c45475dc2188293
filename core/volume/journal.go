package volume

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// journal is what the next daemon needs to carry on with a session. It is not synced, since the guest would not outlive the host.
type journal struct {
	Epoch  uint64 `json:"epoch"`
	Server uint64 `json:"server"`
	// Locks are by mount.
	Locks map[uint64][]lock `json:"locks,omitempty"`
	// Done are the answers of the last exchange to calls that must not be repeated, and Begun is such a call that has none yet.
	Done  []*wire.VolumeAnswer `json:"done,omitempty"`
	Begun *begun               `json:"begun,omitempty"`

	path string
	file *os.File
}

type begun struct {
	Call uint64 `json:"call"`
	// The rest is for an append, whose outcome shows in the file's size.
	Mount uint64           `json:"mount,omitempty"`
	Node  *wire.VolumeNode `json:"node,omitempty"`
	From  uint64           `json:"from,omitempty"`
	To    uint64           `json:"to,omitempty"`
}

// note writes the journal over the last one, whose end may stay behind it.
func (s *session) note() {
	j := s.journal
	j.Locks = map[uint64][]lock{}
	for key, g := range s.grants {
		if len(g.locks) > 0 {
			j.Locks[key] = g.locks
		}
	}
	text, err := json.Marshal(j)
	if err == nil && j.file == nil {
		_ = os.MkdirAll(filepath.Dir(j.path), 0o700)
		j.file, err = os.OpenFile(j.path, os.O_WRONLY|os.O_CREATE, 0o600)
	}
	if err == nil {
		_, err = j.file.WriteAt(text, 0)
	}
	if err != nil { // a full disk must not keep a guest from deleting files
		slog.Debug("writing the journal of a sandbox's volumes", "sandbox", s.ID, "error", err)
	}
}

// once runs a call that must not be repeated.
func (s *session) once(call *begun, work func() *wire.VolumeAnswer) {
	s.journal.Begun = call
	s.note()
	answer := work()
	answer.Id = call.Call
	s.journal.Begun, s.journal.Done = nil, append(s.journal.Done, answer)
	s.note()
}

// recover takes up where the last daemon left off, before any guest's call is let in.
func (s *session) recover(path string) {
	s.journal = &journal{Epoch: s.Epoch, path: path}
	file, err := os.Open(path)
	if err != nil {
		return
	}
	defer file.Close()
	found := &journal{path: path}
	if err := json.NewDecoder(file).Decode(found); err != nil {
		slog.Warn("a sandbox has lost its locks on volumes", "sandbox", s.ID, "error", err)
		return
	}
	s.journal = found
	for key, g := range s.grants {
		g.mu.Lock()
		g.locks = found.Locks[key]
		g.mu.Unlock()
	}
	if found.Begun != nil {
		if answer := s.settle(found.Begun); answer != nil {
			found.Done = append(found.Done, answer)
		}
		found.Begun = nil
		s.note()
	}
	s.answers = found.Done
}

// settle answers the call in which the last daemon died, or returns nil if that had no effect.
func (s *session) settle(call *begun) *wire.VolumeAnswer {
	unknown := &wire.VolumeAnswer{Id: call.Call, Errno: int32(unix.EIO)}
	g := s.grants[call.Mount]
	if g == nil {
		return unknown
	}
	file, err := g.findNode(call.Node)
	if err != nil {
		return unknown
	}
	defer file.Close()
	attr, err := statAt(file, "")
	switch size := attr.GetSize(); {
	case err != nil:
	case size == call.To:
		return &wire.VolumeAnswer{Id: call.Call}
	case size == call.From:
		return nil
	case size > call.From && size < call.To && !g.isHost() && g.truncate(file, int64(call.From)) == nil:
		return nil
	}
	return unknown
}
