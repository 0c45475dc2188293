package sandbox

import (
	"context"
	"errors"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/snapshot"
)

// ParcelFormat is the newest version of a Parcel.
const ParcelFormat = 1

// Bundle is all that a node needs to take over a paused sandbox.
type Bundle struct {
	Format  int               `json:"format"`
	Record  Record            `json:"record"`
	History []byte            `json:"history,omitempty"`
	Outbox  map[string][]byte `json:"outbox,omitempty"`
}

// RemoteSnapshots has the snapshots of a sandbox that this node has taken over and has not needed yet.
type RemoteSnapshots struct {
	Head   snapshot.Stored `json:"head"`
	Origin snapshot.Stored `json:"origin,omitzero"`
}

// wrap also stores the snapshots.
func (m *Manager) wrap(ctx context.Context, record Record) (parcel Bundle, err error) {
	if record.Away == nil {
		record.Away = &RemoteSnapshots{}
		if record.Away.Head, err = m.parts.Snapshots.Export(ctx, record.Head.Snapshot); err == nil && record.Origin != "" {
			record.Away.Origin, err = m.parts.Snapshots.Export(ctx, record.Origin)
		}
		if err != nil {
			return parcel, err
		}
	}
	record.leaveMergeBases()
	record.Head.Layers, record.Keeping, record.Node = nil, Stored, ""
	parcel = Bundle{Format: ParcelFormat, Record: record, Outbox: map[string][]byte{}}
	if parcel.History, err = os.ReadFile(filepath.Join(m.parts.HistoryDir, record.ID)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return parcel, err
	}
	ledger := string(m.ledgerOf(record.ID))
	names, err := fsutil.Names(ledger)
	for i := 0; i < len(names) && err == nil; i++ {
		parcel.Outbox[names[i]], err = os.ReadFile(filepath.Join(ledger, names[i]))
	}
	return parcel, err
}

// Receive adds a sandbox that the cluster has made this node's. Its snapshots are fetched when it is first woken.
func (m *Manager) Receive(parcel Bundle) error {
	record := parcel.Record
	if parcel.Format > ParcelFormat {
		return errdefs.Unsupported.Errorf("the stored sandbox has format %d and this forkd reads %d: upgrade forkd", parcel.Format, ParcelFormat)
	} else if plugin.CheckID(record.ID) != nil || record.Away == nil || record.State != Paused {
		return errdefs.Invalid.Errorf("what the store has for sandbox %.80s is not a paused sandbox", record.ID)
	}
	files := map[string][]byte{}
	if len(parcel.History) > 0 {
		files[filepath.Join(m.parts.HistoryDir, record.ID)] = parcel.History
	}
	for name, data := range parcel.Outbox {
		files[filepath.Join(string(m.ledgerOf(record.ID)), filepath.Base(name))] = data
	}
	for path, data := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), fsutil.WriteFile(path, data, 0o600)); err != nil {
			return err
		}
	}
	record.Keeping, record.Node = Stored, m.node()
	if err := m.records.Put(record); err != nil {
		return err
	}
	m.republish(m.add(record, nil, nil))
	return nil
}

// takeHead returns a paused sandbox's snapshot, held. It needs change.
func (m *Manager) takeHead(ctx context.Context, s *sandbox) (*snapshot.Manifest, error) {
	if err := m.fetchIfAway(ctx, s); err != nil {
		return nil, err
	}
	record, _ := s.current()
	return m.parts.Snapshots.AcquireID(record.Head.Snapshot)
}

func (m *Manager) fetchIfAway(ctx context.Context, s *sandbox) error {
	record, _ := s.current()
	if record.Away == nil {
		return nil
	}
	for _, stored := range []snapshot.Stored{record.Away.Origin, record.Away.Head} {
		if stored.ID != "" {
			manifest, err := m.parts.Snapshots.Import(ctx, stored)
			if err != nil {
				return err
			}
			defer m.parts.Snapshots.Release(ctx, manifest.Hold())
			record.Head = manifest.Hold()
		}
	}
	record.Away = nil
	_, err := m.save(ctx, s, record, nil) // it held nothing
	return err
}
