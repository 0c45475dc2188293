package datadir

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
)

const url = "http://127.0.0.1:1"

func take(t *testing.T, dir string) *Claim {
	t.Helper()
	claim, err := Acquire(dir)
	require.NoError(t, err)
	return claim
}

func TestADirectoryHasOneHolderAtATime(t *testing.T) {
	dir := t.TempDir()
	claim := take(t, dir)
	_, err := Acquire(dir)
	require.ErrorIs(t, err, fsutil.ErrLocked)
	assert.Equal(t, errdefs.Conflict, errdefs.ClassOf(err))
	assert.ErrorContains(t, err, "starting or setting up")

	require.NoError(t, claim.Announce(url, ""))
	_, err = Acquire(dir)
	assert.ErrorContains(t, err, fmt.Sprintf("pid %d, at %s", os.Getpid(), url))
	address, err := ReadAddress(dir)
	require.NoError(t, err)
	assert.Equal(t, Address{URL: url, Pid: os.Getpid()}, address)

	claim.Release()
	_, err = ReadAddress(dir)
	require.ErrorIs(t, err, os.ErrNotExist)
	take(t, dir).Release()
}

func TestTheAddressOfAKilledDaemonIsCleared(t *testing.T) {
	dir := t.TempDir()
	killed := take(t, dir)
	require.NoError(t, killed.Announce(url, ""))
	require.NoError(t, killed.lock.Close())
	defer take(t, dir).Release()
	_, err := ReadAddress(dir)
	assert.ErrorIs(t, err, os.ErrNotExist)
}

func TestReleaseRemovesOnlyAnUnusedDirectoryOfItsOwn(t *testing.T) {
	existing := t.TempDir()
	take(t, existing).Release()
	assert.DirExists(t, existing)

	made := filepath.Join(existing, "data")
	take(t, made).Release()
	assert.NoDirExists(t, made)

	claim := take(t, made)
	_, err := EnsureToken(claim.Dir)
	require.NoError(t, err)
	claim.Release()
	assert.FileExists(t, TokenPath(made))
}

func TestTheTokenIsMadeOnceAndIsPrivate(t *testing.T) {
	token := func(dir string) string {
		claim := take(t, dir)
		defer claim.Release()
		token, err := EnsureToken(claim.Dir)
		require.NoError(t, err)
		return token
	}
	dir := filepath.Join(t.TempDir(), "data")
	first := token(dir)
	assert.Equal(t, first, token(dir))
	assert.NotEqual(t, first, token(t.TempDir()))
	for _, path := range []string{dir, TokenPath(dir)} {
		info, err := os.Stat(path)
		require.NoError(t, err)
		assert.Zero(t, info.Mode().Perm()&0o077, path)
	}
}

func TestTokenFileForms(t *testing.T) {
	const word = "0123456789abcde~"
	claim := take(t, t.TempDir())
	defer claim.Release()
	read := func(text string) (string, error) {
		require.NoError(t, os.WriteFile(TokenPath(claim.Dir), []byte(text), 0o600))
		return EnsureToken(claim.Dir)
	}
	for _, text := range []string{word, word + "\n", "\ufeff" + word + "\r\n", "\n\t " + word + " \n\n"} {
		token, err := read(text)
		require.NoError(t, err, "%q", text)
		assert.Equal(t, word, token)
	}
	for _, text := range []string{"", "\n", word[1:], word + " " + word, word + "\n" + word, word + "é", word + "\x00", word + "\xff"} {
		_, err := read(text)
		require.ErrorIs(t, err, errdefs.Invalid, "%q", text)
		assert.NotContains(t, err.Error(), word[1:], "a token must not reach a log")
	}
}
