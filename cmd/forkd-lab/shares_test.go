package main

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestSharesAreAbsoluteAndNeverNested(t *testing.T) {
	root := t.TempDir()
	t.Chdir(root)
	// "a b" sorts between "a" and "a/inner".
	for _, dir := range []string{"a/inner", "a b", "ab"} {
		require.NoError(t, os.MkdirAll(dir, 0o700))
	}
	shares, err := resolveShares([]string{"a/inner", "ab/", "a b", root + "/a", "./a"})
	require.NoError(t, err)
	assert.Equal(t, []string{root + "/a", root + "/a b", root + "/ab"}, shares)
}

func TestOnlyDirectoriesBelowTheRootCanBeShared(t *testing.T) {
	file := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(file, nil, 0o600))
	for share, words := range map[string]string{"/": "not a directory below /", file: "not a directory below /", file + "-missing": "no such file"} {
		_, err := resolveShares([]string{share})
		assert.ErrorContains(t, err, words)
	}
}

func TestTheNumberOfSharesIsLimited(t *testing.T) {
	var dirs []string
	for range maxShares + 1 {
		dirs = append(dirs, t.TempDir())
	}
	_, err := resolveShares(dirs[1:])
	require.NoError(t, err)
	_, err = resolveShares(dirs)
	assert.ErrorContains(t, err, fmt.Sprint("the limit is ", maxShares))
}
