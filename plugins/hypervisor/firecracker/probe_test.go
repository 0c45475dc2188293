package firecracker

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAnOldFirecrackerOnPathDoesNotHideTheFetchedOne(t *testing.T) {
	install := func(version string) string {
		path := filepath.Join(t.TempDir(), "firecracker")
		require.NoError(t, os.WriteFile(path, []byte("#!/bin/sh\necho Firecracker v"+version), 0o755))
		return path
	}
	old, fetched := install("1.7.0"), install("1.16.1")
	t.Setenv("PATH", filepath.Dir(old))
	d := &driver{fallback: fetched}
	version, err := d.find()
	require.NoError(t, err)
	require.Equal(t, []string{fetched, "1.16.1"}, []string{d.program, version})

	for _, d := range []*driver{{}, {program: old, fallback: fetched}} {
		_, err = d.find()
		require.ErrorContains(t, err, "is Firecracker 1.7.0")
	}
}
