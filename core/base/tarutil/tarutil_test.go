package tarutil

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/stretchr/testify/require"
)

func TestAddNoticesAFileThatChangesSize(t *testing.T) {
	root, err := os.OpenRoot(t.TempDir())
	require.NoError(t, err)
	defer root.Close()
	for content, want := range map[string]error{"ab": ErrShrank, "abc": nil, "abcd": ErrGrew} {
		require.NoError(t, root.WriteFile("file", []byte("abc"), 0o600))
		info, err := root.Lstat("file")
		require.NoError(t, err)
		require.NoError(t, root.WriteFile("file", []byte(content), 0o600))
		archive := tar.NewWriter(io.Discard)
		require.ErrorIs(t, Add(archive, &tar.Header{Name: "file"}, root, "file", info), want)
		require.Equal(t, content == "ab", archive.Close() != nil, "only a file that shrank spoils the archive")
	}
}

func TestUnpack(t *testing.T) {
	var packed bytes.Buffer
	archive := tar.NewWriter(&packed)
	for _, name := range []string{"a", "b"} {
		require.NoError(t, Write(archive, &tar.Header{Name: name, Size: 3}, strings.NewReader("abc")))
	}
	require.NoError(t, archive.Close())
	late := errors.New("the sender failed")
	for _, c := range []struct {
		archive io.Reader
		steps   string
		err     error
	}{
		{bytes.NewReader(packed.Bytes()), "begin a b", nil},
		{strings.NewReader(""), "begin", nil},
		{strings.NewReader(strings.Repeat("x", 1024)), "", ErrMalformed},
		{bytes.NewReader(packed.Bytes()[:514]), "begin a", ErrMalformed},
		{io.MultiReader(bytes.NewReader(packed.Bytes()), iotest.ErrReader(late)), "begin a b", late},
	} {
		var steps []string
		err := Unpack(c.archive, func() error { steps = append(steps, "begin"); return nil },
			func(header *tar.Header, _ io.Reader) error { steps = append(steps, header.Name); return nil })
		require.ErrorIs(t, err, c.err)
		require.Equal(t, c.steps, strings.Join(steps, " "))
	}
}
