package migration

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// bundleFormat is the newest version of a Bundle.
const bundleFormat = 1

// Bundle is all that a node needs to take over a paused sandbox.
type Bundle struct {
	Format  int               `json:"format"`
	Record  sandbox.Record    `json:"record"`
	History []byte            `json:"history,omitempty"`
	Outbox  map[string][]byte `json:"outbox,omitempty"`
}

// WithoutMergeBases is for a record that goes to another node, where those snapshots are not.
func WithoutMergeBases(r sandbox.Record) sandbox.Record {
	r.Ancestors, r.Merges = slices.Clone(r.Ancestors), nil
	for i := range r.Ancestors {
		r.Ancestors[i].Snapshot = ""
	}
	return r
}

// upload puts a paused sandbox's snapshots and bundle into the store.
func (m *Migrator) upload(ctx context.Context, record sandbox.Record) (sent objstore.Object, err error) {
	if record.Remote == nil {
		record.Remote = &sandbox.RemoteSnapshots{}
		if record.Remote.Head, err = m.Snapshots.Copies.Export(ctx, record.Head.Snapshot); err == nil && record.Origin != "" {
			record.Remote.Origin, err = m.Snapshots.Copies.Export(ctx, record.Origin)
		}
		if err != nil {
			return sent, err
		}
	}
	record.Head.Layers, record.Ownership, record.Node = nil, sandbox.Stored, ""
	bundle := Bundle{Format: bundleFormat, Record: WithoutMergeBases(record), Outbox: map[string][]byte{}}
	if bundle.History, err = os.ReadFile(m.history.Path(record.ID)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return sent, err
	}
	ledger := string(m.outbox.LedgerOf(record.ID))
	names, err := fsutil.Names(ledger)
	for i := 0; i < len(names) && err == nil; i++ {
		bundle.Outbox[names[i]], err = os.ReadFile(filepath.Join(ledger, names[i]))
	}
	encoded, encodeErr := json.Marshal(bundle)
	store, openErr := m.OpenStore(record.ID)
	if err = errors.Join(err, encodeErr, openErr); err != nil {
		return sent, err
	}
	return store.Publish(ctx, func(string) (objstore.Object, []objstore.Object, error) {
		sent, err := store.Put(ctx, encoded)
		return sent, []objstore.Object{sent}, err
	})
}

// ReadBundle fetches a stored sandbox.
func (m *Migrator) ReadBundle(ctx context.Context, id string, object objstore.Object) (bundle Bundle, err error) {
	store, err := m.OpenStore(id)
	if err != nil {
		return bundle, err
	}
	encoded, err := store.Get(ctx, object)
	if err != nil {
		return bundle, err
	}
	err = json.Unmarshal(encoded, &bundle)
	if record := bundle.Record; bundle.Format > bundleFormat {
		return bundle, fsutil.CheckFormat("the stored sandbox", bundle.Format, bundleFormat)
	} else if err != nil || record.ID != id || plugin.CheckID(id) != nil || record.Remote == nil || record.State != sandbox.Paused {
		return bundle, errdefs.Invalid.Errorf("what the store has for sandbox %.80s is not that sandbox, paused", id)
	}
	return bundle, nil
}

// download adds a sandbox that the cluster has made this node's. Its snapshots are fetched when they are first needed.
func (m *Migrator) download(ctx context.Context, id string, object objstore.Object) error {
	bundle, err := m.ReadBundle(ctx, id, object)
	if err != nil {
		return err
	}
	record := bundle.Record
	m.Sandboxes.AwaitErasures() // it may have left this node a moment ago
	files := map[string][]byte{}
	if len(bundle.History) > 0 {
		files[m.history.Path(record.ID)] = bundle.History
	}
	for name, data := range bundle.Outbox {
		files[filepath.Join(string(m.outbox.LedgerOf(record.ID)), filepath.Base(name))] = data
	}
	for path, data := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), fsutil.WriteFile(path, data, 0o600)); err != nil {
			return err
		}
	}
	record.Ownership, record.Node = sandbox.Stored, m.Name
	return m.Sandboxes.Insert(record)
}

// fetch brings the snapshots of a sandbox that this node has taken over. That changes nothing for the others, so it needs no claim.
func (m *Migrator) fetch(ctx context.Context, s *sandbox.Sandbox) error {
	remote := s.Record().Remote
	if remote == nil {
		return nil
	}
	var head snapshot.Ref
	for _, stored := range []snapshot.Stored{remote.Origin, remote.Head} {
		if stored.ID != "" {
			manifest, err := m.Snapshots.Copies.Import(ctx, stored)
			if err != nil {
				return err
			}
			head = manifest.Ref()
			defer m.Snapshots.Release(ctx, head)
		}
	}
	return s.LockRecord(ctx, func(e *sandbox.Editor) error {
		record := e.Record()
		record.Head, record.Remote = head, nil
		return e.Save(ctx, record)
	})
}
