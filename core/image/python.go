package image

import (
	"context"
	_ "embed"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

// Image is a guest's root file system.
type Image struct {
	// Root is a read-only ext4 file system.
	Root Digest `json:"root"`
	// Env holds the NAME=value pairs that commands start with.
	Env []string `json:"env"`
}

//go:embed python-hook.sh
var pythonHook string

var (
	pythonPackages = []string{
		"python3", "python-is-python3", "python3-numpy", "libopenblas0-pthread", "python3-pip", "python3-venv",
		"bash", "git", "make", "sudo", "curl", "ca-certificates", "procps", "iproute2", "netbase", "tzdata", "less",
	}
	pythonRecipe = []string{
		"--variant=minbase",
		"--include=" + strings.Join(pythonPackages, ","),
		// Excluded and not deleted, so that an upgrade does not bring it back.
		"--dpkgopt=path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
		"--customize-hook=" + strings.TrimSpace(pythonHook),
	}
	pythonEnv    = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"}
	pythonRecord = recordName("python", slices.Concat([]string{debianSuite}, pythonRecipe, pythonEnv)...)
)

// PythonImage returns the default image, if it has been built.
func (s *Store) PythonImage() (Image, error) {
	if image := s.readRecord(pythonRecord).Image; image != nil {
		return *image, nil
	}
	return Image{}, errdefs.NotFound.Errorf("the Python image has not been built: run `forkd setup`")
}

// EnsurePythonImage returns the default image: Debian with Python and numpy.
// It builds the image if need be, which takes the network and a minute or two.
func (s *Store) EnsurePythonImage(ctx context.Context, opts Options) (Image, error) {
	return ensure(ctx, s, opts, s.PythonImage, func() error {
		root, err := s.putWritten(ctx, func(file *os.File) error {
			return s.bootstrap(ctx, opts, "Python image", pythonRecipe, func(archive io.Reader) error {
				return writeExt4(archive, file)
			})
		})
		if err != nil {
			return err
		}
		return s.writeRecord(pythonRecord, record{Image: &Image{Root: root, Env: pythonEnv}})
	})
}
