package cluster

import (
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

const (
	memberFile, memberFormat = "cluster.json", 1
	secretName               = "forkd-cluster"
)

// member is what a data directory keeps of its cluster, so that it can start while the API server is away.
type member struct {
	Format int `json:"format"`
	// Key stands for this data directory. A host that is set up afresh under its old name is another node.
	Key  string `json:"key"`
	Keys keys   `json:"keys"`
	// Joined is set once the directory's own snapshots are the cluster's.
	Joined bool `json:"joined"`
}

// keys are what all nodes have in common. The first makes them.
type keys struct {
	Cluster string `json:"cluster"`
	Token   string `json:"token"`
	Vault   []byte `json:"vault"`
	// Certificate and Key, in PEM, prove a node to the others.
	Certificate []byte `json:"certificate"`
	Key         []byte `json:"key"`
}

// Decorate gives the token a field of its own.
func (k *keys) Decorate(object map[string]any) {
	object["data"] = map[string]any{"token": base64.StdEncoding.EncodeToString([]byte(k.Token))}
}

// IsMember reports whether a data directory is a node's.
func IsMember(dataDir string) bool { return fsutil.Exists(filepath.Join(dataDir, memberFile)) }

// RefuseAlone is for a daemon without a cluster, which could wake what runs elsewhere.
func RefuseAlone(dataDir string) error {
	if !IsMember(dataDir) {
		return nil
	}
	return errdefs.Conflict.Errorf("%s belongs to a node of a cluster: set cluster.store, or to leave for good, drain the node and delete %s", dataDir, memberFile)
}

func (c *Cluster) memberPath() string { return filepath.Join(c.config.DataDir, memberFile) }

func (c *Cluster) enter(ctx context.Context, occupied bool) error {
	err := fsutil.ReadJSON(c.memberPath(), &c.member)
	switch {
	case c.member.Format > memberFormat:
		return errdefs.Unsupported.Errorf("%s has format %d and this forkd reads %d: upgrade forkd", c.memberPath(), c.member.Format, memberFormat)
	case err == nil && len(c.member.Key) != keyDigits:
		return errdefs.Invalid.Errorf("%s is damaged: it has no key", c.memberPath())
	case err == nil:
		return c.restoreToken()
	case !errors.Is(err, os.ErrNotExist):
		return err
	case occupied:
		return errdefs.Conflict.Errorf("%s has sandboxes, tenants or volumes of its own, and only snapshots can be brought into a cluster: delete them, or use another data directory", c.config.DataDir)
	}
	shared, err := c.secrets.Change(ctx, secretName, func(current *keys) (*keys, error) {
		if current != nil {
			return current, nil
		}
		return newKeys(c.config.DataDir)
	})
	if err != nil {
		return fmt.Errorf("joining the cluster: %w", err)
	}
	c.member = member{Format: memberFormat, Key: ident.New("")[1:][:keyDigits], Keys: *shared}
	if err := errors.Join(datadir.WriteToken(c.config.DataDir, shared.Token), secret.NewVault(c.config.DataDir).Import(shared.Vault)); err != nil {
		return err
	}
	return fsutil.WriteJSON(c.memberPath(), c.member)
}

// restoreToken puts back a token file that was deleted, since a new token would open this node alone.
func (c *Cluster) restoreToken() error {
	if fsutil.Exists(datadir.TokenPath(c.config.DataDir)) {
		return nil
	}
	return datadir.WriteToken(c.config.DataDir, c.member.Keys.Token)
}

func newKeys(dataDir string) (made *keys, err error) {
	made = &keys{Cluster: ident.New("cluster")}
	if made.Token, err = datadir.EnsureToken(dataDir); err == nil {
		made.Vault, err = secret.NewVault(dataDir).Export()
	}
	if err == nil {
		made.Certificate, made.Key, err = newCertificate()
	}
	return made, err
}

// confirmCluster keeps an empty or foreign namespace from passing for one in which all was deleted.
func (c *Cluster) confirmCluster(ctx context.Context) error {
	shared, err := c.secrets.Get(ctx, secretName)
	if err == nil && (shared == nil || shared.Cluster != c.member.Keys.Cluster) {
		return errdefs.Conflict.Errorf("the Secret %s in the namespace %s is not that of the cluster that %s has joined: restore it with the cluster's other objects, or give the node a new data directory",
			secretName, c.api.Namespace, c.config.DataDir)
	}
	return err
}

// join lists the directory's own snapshots. The default one gives way to the cluster's, since every host makes one.
func (c *Cluster) join(ctx context.Context) error {
	for _, own := range c.Snapshots.Listed() {
		listed, err := c.listings.Get(ctx, own.Key())
		if err == nil && listed == nil {
			slog.Info("giving a snapshot to the cluster", "tag", own.Tag)
			err = c.Snapshots.Contribute(ctx, own)
		} else if err == nil && listed.Manifest.ID != own.ID {
			err = snapshot.ErrTagTaken
		}
		if isTaken := errors.Is(err, snapshot.ErrTagTaken); isTaken && own.Tag != label.DefaultTag {
			return errdefs.Conflict.Errorf("the cluster has another snapshot %s than this data directory: delete one of them, or push this one somewhere first", own.Tag)
		} else if err != nil && !isTaken {
			return fmt.Errorf("giving the snapshot %s to the cluster: %w", own.Tag, err)
		}
	}
	c.member.Joined = true
	return fsutil.WriteJSON(c.memberPath(), c.member)
}
