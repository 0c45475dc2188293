package cluster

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

// withoutMergeBases is for a record that goes to another node, where those snapshots are not.
func withoutMergeBases(r sandbox.Record) sandbox.Record {
	r.Ancestors, r.Merges = slices.Clone(r.Ancestors), nil
	for i := range r.Ancestors {
		r.Ancestors[i].Snapshot = ""
	}
	return r
}

// send puts a paused sandbox's bundle and snapshots into the store.
func (c *Cluster) send(ctx context.Context, record sandbox.Record) (sent objstore.Object, err error) {
	bundle, err := c.bundle(ctx, record)
	if err != nil {
		return sent, err
	}
	encoded, err := json.Marshal(bundle)
	if err != nil {
		return sent, err
	}
	store, err := c.openStore(record.ID)
	if err != nil {
		return sent, err
	} else if sent, err = store.Put(ctx, encoded); err != nil {
		return sent, err
	}
	return sent, store.Publish(ctx, sent, []objstore.Object{sent})
}

func (c *Cluster) bundle(ctx context.Context, record sandbox.Record) (bundle Bundle, err error) {
	if record.Remote == nil {
		record.Remote = &sandbox.RemoteSnapshots{}
		if record.Remote.Head, err = c.Snapshots.Export(ctx, record.Head.Snapshot); err == nil && record.Origin != "" {
			record.Remote.Origin, err = c.Snapshots.Export(ctx, record.Origin)
		}
		if err != nil {
			return bundle, err
		}
	}
	record.Head.Layers, record.Ownership, record.Node = nil, sandbox.Stored, ""
	bundle = Bundle{Format: bundleFormat, Record: withoutMergeBases(record), Outbox: map[string][]byte{}}
	if bundle.History, err = os.ReadFile(c.history.Path(record.ID)); err != nil && !errors.Is(err, os.ErrNotExist) {
		return bundle, err
	}
	ledger := string(c.outboxes.LedgerOf(record.ID))
	names, err := fsutil.Names(ledger)
	for i := 0; i < len(names) && err == nil; i++ {
		bundle.Outbox[names[i]], err = os.ReadFile(filepath.Join(ledger, names[i]))
	}
	return bundle, err
}

// unbundle adds a sandbox that the cluster has made this node's. Its snapshots are fetched when they are first needed.
func (c *Cluster) unbundle(bundle Bundle) error {
	record := bundle.Record
	if bundle.Format > bundleFormat {
		return errdefs.Unsupported.Errorf("the stored sandbox has format %d and this forkd reads %d: upgrade forkd", bundle.Format, bundleFormat)
	} else if plugin.CheckID(record.ID) != nil || record.Remote == nil || record.State != sandbox.Paused {
		return errdefs.Invalid.Errorf("what the store has for sandbox %.80s is not a paused sandbox", record.ID)
	}
	files := map[string][]byte{}
	if len(bundle.History) > 0 {
		files[c.history.Path(record.ID)] = bundle.History
	}
	for name, data := range bundle.Outbox {
		files[filepath.Join(string(c.outboxes.LedgerOf(record.ID)), filepath.Base(name))] = data
	}
	for path, data := range files {
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o700), fsutil.WriteFile(path, data, 0o600)); err != nil {
			return err
		}
	}
	record.Ownership, record.Node = sandbox.Stored, c.Name()
	return c.Sandboxes.Insert(record)
}

// fetch brings the snapshots of a sandbox that this node has taken over. That changes nothing for the others, so it needs no claim.
func (c *Cluster) fetch(ctx context.Context, s *sandbox.Sandbox) error {
	remote := s.Record().Remote
	if remote == nil {
		return nil
	}
	var head snapshot.Ref
	for _, stored := range []snapshot.Stored{remote.Origin, remote.Head} {
		if stored.ID != "" {
			manifest, err := c.Snapshots.Import(ctx, stored)
			if err != nil {
				return err
			}
			head = manifest.Ref()
			defer c.Snapshots.Release(ctx, head)
		}
	}
	return s.LockRecord(ctx, func(e *sandbox.Editor) error {
		record := e.Record()
		record.Head, record.Remote = head, nil
		return e.Save(ctx, record)
	})
}
