package enginetest

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"os"
	"strings"
	_ "unsafe" // for go:linkname

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
)

const agentFile = "forkd-agent"

// The names of these records follow from recipes that package image keeps to itself.
var (
	//go:linkname kernelRecord github.com/forkd/forkd/core/image.kernelRecord
	kernelRecord string
	//go:linkname pythonRecord github.com/forkd/forkd/core/image.pythonRecord
	pythonRecord string
)

// installImages leaves what `forkd setup` would, with a few bytes for each file.
func (h *Host) installImages() error {
	images, err := image.Open(h.Config.DataDir)
	if err != nil {
		return err
	}
	put := func(content []byte) image.Digest {
		staged := h.path("blob")
		defer os.Remove(staged)
		writeErr := os.WriteFile(staged, content, 0o600)
		digest, importErr := images.Import(context.Background(), staged)
		err = errors.Join(err, writeErr, importErr)
		return digest
	}
	var modules bytes.Buffer
	archive, builtIn := tar.NewWriter(&modules), strings.Join(image.GuestModules, "\n")
	_ = archive.WriteHeader(&tar.Header{Name: "modules.builtin", Size: int64(len(builtIn))})
	_, _ = archive.Write([]byte(builtIn))
	err = archive.Close() // which reports any failure of those
	elf := put([]byte("kernel"))
	kernel := image.Kernel{Release: "fake", ELF: elf, BzImage: elf, Modules: put(modules.Bytes())}
	root := image.Image{Root: put([]byte("root")), Env: []string{"PATH=" + wire.DefaultPath, "LANG=C.UTF-8"}}
	err = errors.Join(err,
		os.WriteFile(h.path(agentFile), []byte("agent"), 0o600),
		fsutil.WriteJSON(h.path("assets", kernelRecord), map[string]any{"format": 1, "kernel": kernel}),
		fsutil.WriteJSON(h.path("assets", pythonRecord), map[string]any{"format": 1, "image": root}))
	// Records that the store does not take would have a build download the real ones.
	_, kernelErr := images.Kernel()
	_, rootErr := images.PythonImage()
	return errors.Join(err, kernelErr, rootErr)
}
