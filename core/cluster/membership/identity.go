package membership

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/config/datadir"
	"github.com/forkd/forkd/core/egress/secret"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	identityFile, identityFormat = "cluster.json", 1
	secretName                   = "forkd-cluster"
	// ServerName is in the certificate that all nodes share.
	ServerName = "forkd-node"
)

// Identity is what a data directory keeps of its cluster, so that it can start while the API server is away.
type Identity struct {
	Format int `json:"format"`
	// Key stands for this data directory. A host that is set up afresh under its old name is another node.
	Key  string `json:"key"`
	Keys Keys   `json:"keys"`
	// Joined is set once the directory's own snapshots are the cluster's.
	Joined bool `json:"joined"`
}

// Keys are what all nodes have in common. The first makes them.
type Keys struct {
	Cluster string `json:"cluster"`
	Token   string `json:"token"`
	Vault   []byte `json:"vault"`
	// Certificate and Key, in PEM, prove a node to the others.
	Certificate []byte `json:"certificate"`
	Key         []byte `json:"key"`
}

// Decorate gives the token a field of its own.
func (k *Keys) Decorate(object map[string]any) {
	object["data"] = map[string]any{"token": base64.StdEncoding.EncodeToString([]byte(k.Token))}
}

// IsMember reports whether a data directory is a node's.
func IsMember(dataDir string) bool { return fsutil.Exists(filepath.Join(dataDir, identityFile)) }

// RefuseAlone is for a daemon without a cluster, which could wake what runs elsewhere.
func RefuseAlone(dataDir string) error {
	if !IsMember(dataDir) {
		return nil
	}
	return errdefs.Conflict.Errorf("%s belongs to a node of a cluster: set cluster.store, or to leave for good, drain the node and delete %s", dataDir, identityFile)
}

// SaveIdentity writes it to the data directory.
func (l *Local) SaveIdentity() error {
	return fsutil.WriteJSON(filepath.Join(l.Config.DataDir, identityFile), l.Identity)
}

// loadIdentity gives a new data directory the cluster's keys.
func (m *Members) loadIdentity(ctx context.Context, occupied bool) error {
	dir := m.Config.DataDir
	path := filepath.Join(dir, identityFile)
	switch err := fsutil.ReadJSON(path, &m.Identity); {
	case m.Format > identityFormat:
		return fsutil.CheckFormat(path, m.Format, identityFormat)
	case err == nil && len(m.Key) != keyDigits:
		return errdefs.Invalid.Errorf("%s is damaged: it has no key", path)
	case err == nil && !fsutil.Exists(datadir.TokenPath(dir)): // a new token would open this node alone
		return datadir.WriteToken(dir, m.Keys.Token)
	case !errors.Is(err, os.ErrNotExist):
		return err
	case occupied:
		return errdefs.Conflict.Errorf("%s has sandboxes, tenants or volumes of its own, and only snapshots can be brought into a cluster: delete them, or use another data directory", dir)
	}
	shared, err := m.secrets.Change(ctx, secretName, func(current *Keys) (*Keys, error) {
		if current != nil {
			return current, nil
		}
		return newKeys(dir)
	})
	if err != nil {
		return fmt.Errorf("joining the cluster: %w", err)
	}
	m.Identity = Identity{Format: identityFormat, Key: ident.New("")[1:][:keyDigits], Keys: *shared}
	if err := errors.Join(datadir.WriteToken(dir, shared.Token), secret.NewVault(dir).Import(shared.Vault)); err != nil {
		return err
	}
	return m.SaveIdentity()
}

func newKeys(dataDir string) (made *Keys, err error) {
	made = &Keys{Cluster: ident.New("cluster")}
	if made.Token, err = datadir.EnsureToken(dataDir); err == nil {
		made.Vault, err = secret.NewVault(dataDir).Export()
	}
	if err == nil {
		made.Certificate, made.Key, err = newCertificate()
	}
	return made, err
}

func newCertificate() (certificate, key []byte, err error) {
	public, private, err := ed25519.GenerateKey(rand.Reader)
	if err != nil {
		return nil, nil, err
	}
	own := &x509.Certificate{
		Subject: pkix.Name{CommonName: ServerName}, DNSNames: []string{ServerName}, NotBefore: time.Unix(0, 0), NotAfter: time.Now().AddDate(100, 0, 0),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
	}
	if certificate, err = x509.CreateCertificate(rand.Reader, own, own, public, private); err == nil {
		key, err = x509.MarshalPKCS8PrivateKey(private)
	}
	return pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificate}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key}), err
}

// resync first keeps an empty or foreign namespace from passing for one in which all was deleted.
func (m *Members) resync(ctx context.Context) error {
	if shared, err := m.secrets.Get(ctx, secretName); err != nil {
		return err
	} else if shared == nil || shared.Cluster != m.Keys.Cluster {
		return errdefs.Conflict.Errorf("the Secret %s in the namespace %s is not that of the cluster that %s has joined: restore it with the cluster's other objects, or give the node a new data directory",
			secretName, m.API.Namespace, m.Config.DataDir)
	}
	return m.API.Resync(ctx)
}
