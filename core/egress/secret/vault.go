package secret

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/network"
)

const keyFile, keyFormat = "secrets.key", 1

// keys is the key file's content.
type keys struct {
	Format int `json:"format"`
	// Values is the AES-256 key that seals them.
	Values        []byte `json:"values"`
	AuthorityCert string `json:"authority_cert"`
	AuthorityKey  string `json:"authority_key"`

	sealer cipher.AEAD
}

// Vault seals and opens the secrets of one data directory.
type Vault struct {
	path string

	mu   sync.Mutex
	keys *keys
}

// NewVault touches nothing: the key file is made when the first secret is sealed.
func NewVault(dataDir string) *Vault { return &Vault{path: filepath.Join(dataDir, keyFile)} }

func (v *Vault) load(create bool) (*keys, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.keys != nil {
		return v.keys, nil
	}
	k := &keys{}
	err := fsutil.ReadJSON(v.path, k)
	switch {
	case errors.Is(err, os.ErrNotExist) && create:
		k.Format, k.Values = keyFormat, make([]byte, 32)
		rand.Read(k.Values)
		if k.AuthorityCert, k.AuthorityKey, err = newAuthority(); err == nil {
			err = fsutil.WriteJSON(v.path, k)
		}
	case errors.Is(err, os.ErrNotExist):
		err = v.lostKey()
	case err == nil:
		err = fsutil.CheckFormat(v.path, k.Format, keyFormat)
	}
	if err != nil {
		return nil, err
	}
	block, err := aes.NewCipher(k.Values)
	if err == nil {
		k.sealer, err = cipher.NewGCMWithRandomNonce(block)
	}
	if err != nil {
		return nil, fmt.Errorf("%s is damaged: %w", v.path, err)
	}
	v.keys = k
	return k, nil
}

// Export returns the key file, which it makes if need be, for the other nodes of a cluster.
func (v *Vault) Export() ([]byte, error) {
	if _, err := v.load(true); err != nil {
		return nil, err
	}
	return os.ReadFile(v.path)
}

// Import replaces the key file.
func (v *Vault) Import(file []byte) error {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.keys = nil
	return fsutil.WriteFile(v.path, file, 0o600)
}

func (v *Vault) lostKey() error {
	return errdefs.Conflict.Errorf("the sandbox's secrets were sealed with a key that is not in %s: put that file back, or give the secrets again", v.path)
}

// purpose ties a sealed value to its name and hosts, so that editing the store cannot send it elsewhere.
func purpose(name string, hosts []string) []byte {
	return []byte(name + "\x00" + strings.Join(hosts, "\x00"))
}

// Seal checks secrets and encrypts their values.
func (v *Vault) Seal(secrets map[string]Plain) (Set, error) {
	if err := check(secrets); err != nil || len(secrets) == 0 {
		return nil, err
	}
	k, err := v.load(true)
	if err != nil {
		return nil, err
	}
	set := Set{}
	for name, plain := range secrets {
		set[name] = Sealed{Hosts: plain.Hosts, Header: plain.Header, Value: k.sealer.Seal(nil, nil, []byte(plain.Value), purpose(name, plain.Hosts))}
	}
	return set, nil
}

// Open gives a set as a network backend takes it.
func (v *Vault) Open(set Set) (secrets []*network.Secret, authority *network.Authority, err error) {
	if len(set) == 0 {
		return nil, nil, nil
	}
	k, err := v.load(false)
	if err != nil {
		return nil, nil, err
	}
	for _, name := range slices.Sorted(maps.Keys(set)) {
		sealed := set[name]
		value, err := k.sealer.Open(nil, nil, sealed.Value, purpose(name, sealed.Hosts))
		if err != nil {
			return nil, nil, v.lostKey()
		}
		secrets = append(secrets, &network.Secret{Name: name, Placeholder: Placeholder(name), Value: string(value), Hosts: sealed.Hosts, Header: sealed.Header})
	}
	return secrets, &network.Authority{CertPem: []byte(k.AuthorityCert), KeyPem: []byte(k.AuthorityKey)}, nil
}
