// Package datadir is the data directory's lock, and the two files by which local
// clients find and enter its daemon.
package datadir

import (
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	tokenFile   = "token"
	addressFile = "daemon.json"
	minToken    = 16
)

// Claim is the sole right to use a data directory.
type Claim struct {
	Dir     string
	lock    *os.File
	created bool
}

// Acquire creates the directory if need be, and locks it. If another process has it, the error wraps fsutil.ErrLocked.
func Acquire(dir string) (*Claim, error) {
	claim := &Claim{Dir: dir, created: !fsutil.Exists(dir)}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, fmt.Errorf("creating the data directory: %w", err)
	}
	var err error
	if claim.lock, err = fsutil.TryLock(dir); errors.Is(err, fsutil.ErrLocked) {
		holder := "another forkd, which is starting or setting up"
		if address, err := ReadAddress(dir); err == nil {
			holder = fmt.Sprintf("another daemon (pid %d, at %s); `forkd stop` ends it", address.Pid, address.URL)
		}
		return nil, errdefs.Conflict.Errorf("the data directory %w: it is in use by %s", err, holder)
	} else if err != nil {
		return nil, err
	}
	if err := os.RemoveAll(filepath.Join(dir, addressFile)); err != nil { // left by a daemon that was killed
		claim.Release()
		return nil, err
	}
	return claim, nil
}

// Release unlocks the directory, and removes it if Acquire made it and nothing came of that.
func (c *Claim) Release() {
	_ = os.Remove(filepath.Join(c.Dir, addressFile))
	if c.created {
		_ = os.Remove(c.Dir)
	}
	c.lock.Close()
}

// Address is where a data directory's daemon listens.
type Address struct {
	URL string `json:"url"`
	Pid int    `json:"pid"`
	// TLSURL is the configured address of a daemon with TLS, whose URL is then one for this host alone.
	TLSURL string `json:"tls_url,omitempty"`
}

// Announce publishes this process as the directory's daemon.
func (c *Claim) Announce(url, tlsURL string) error {
	return fsutil.WriteJSON(filepath.Join(c.Dir, addressFile), Address{URL: url, Pid: os.Getpid(), TLSURL: tlsURL})
}

// ReadAddress returns what the directory's last daemon announced. It may have been killed since.
func ReadAddress(dir string) (address Address, err error) {
	err = fsutil.ReadJSON(filepath.Join(dir, addressFile), &address)
	return address, err
}

// TokenPath returns the file that holds the administrator's token.
func TokenPath(dir string) string { return filepath.Join(dir, tokenFile) }

// LogPath returns the log of a daemon that was started in the background.
func LogPath(dir string) string { return filepath.Join(dir, "daemon.log") }

// EnsureToken returns the administrator's token, and makes it the first time. The caller has the claim.
func EnsureToken(dir string) (string, error) {
	if !fsutil.Exists(TokenPath(dir)) {
		if err := WriteToken(dir, rand.Text()); err != nil {
			return "", err
		}
	}
	return ReadToken(dir)
}

// WriteToken replaces the administrator's token.
func WriteToken(dir, token string) error {
	return fsutil.WriteFile(TokenPath(dir), []byte(token+"\n"), 0o600)
}

// ReadToken returns the administrator's token.
func ReadToken(dir string) (string, error) {
	path := TokenPath(dir)
	text, err := os.ReadFile(path)
	if err != nil {
		return "", err
	}
	text, _ = document.Text(text) // what is not text is refused below
	token := strings.TrimSpace(string(text))
	if len(token) < minToken || strings.ContainsFunc(token, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return "", errdefs.Invalid.Errorf("%s must hold one word of at least %d ASCII characters; delete it to get a new token", path, minToken)
	}
	return token, nil
}
