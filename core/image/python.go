package image

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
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
	pythonEnv    = []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"}
	pythonRecord = pythonRecordWith(debianSuite, nil)
)

// exactNames keeps apt from reading a name that it does not know as a regular expression.
const exactNames = `APT::Cmd::Pattern-Only "true";`

func pythonRecipe(suite string, extra []string) []string {
	recipe := []string{
		"--variant=minbase",
		"--include=" + strings.Join(slices.Concat(pythonPackages, slices.Compact(slices.Sorted(slices.Values(extra)))), ","),
		// Excluded and not deleted, so that an upgrade does not bring it back.
		"--dpkgopt=path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
		"--customize-hook=" + strings.ReplaceAll(strings.TrimSpace(pythonHook), pythonOfSuite[debianSuite], pythonOfSuite[suite]),
	}
	if len(extra) > 0 {
		recipe = append(recipe, "--aptopt="+exactNames)
	}
	return recipe
}

func pythonRecordWith(suite string, extra []string) string {
	return recordName("python", slices.Concat([]string{suite}, pythonRecipe(suite, extra), pythonEnv)...)
}

// PythonImage returns the default image, if it has been built.
func (s *Store) PythonImage() (Image, error) { return s.recordedImage(pythonRecord) }

func (s *Store) recordedImage(name string) (Image, error) {
	if image := s.readRecord(name).Image; image != nil {
		return *image, nil
	}
	return Image{}, errdefs.NotFound.Errorf("the Python image has not been built: run `forkd setup`")
}

// EnsurePythonImage returns the default image, Debian with Python and numpy, with any extra
// packages, whose names the caller has checked. It builds the image if need be, which takes
// the network and a minute or two. That is still far quicker than dpkg in an emulated guest.
func (s *Store) EnsurePythonImage(ctx context.Context, opts Options, extra ...string) (Image, error) {
	name, stale := pythonRecordWith(opts.suite(), extra), opts.Refresh
	find := func() (Image, error) {
		if stale {
			return Image{}, errdefs.NotFound
		}
		return s.recordedImage(name)
	}
	subject := "Python image"
	if len(extra) > 0 {
		subject = "image with packages"
	}
	return ensure(ctx, s, opts, find, func() error {
		root, err := s.putWritten(ctx, func(file *os.File) error {
			return s.bootstrap(ctx, opts, subject, pythonRecipe(opts.suite(), extra), func(archive io.Reader) error {
				return WriteExt4(archive, file)
			})
		})
		if err != nil {
			return err
		}
		stale = false
		return s.writeRecord(name, record{Image: &Image{Root: root, Env: pythonEnv}, Stocked: s.readRecord(name).Stocked, Suite: opts.Suite})
	})
}

// Stock is EnsurePythonImage for an image that is wanted later: Prune keeps it though no snapshot has it yet.
func (s *Store) Stock(ctx context.Context, opts Options, extra ...string) error {
	built, err := s.EnsurePythonImage(ctx, opts, extra...)
	if name := pythonRecordWith(opts.suite(), extra); err == nil && s.readRecord(name).Stocked == nil {
		return s.writeRecord(name, record{Image: &built, Stocked: extra, Suite: opts.Suite})
	}
	return err
}

// Unstock says that an image has found its use. From now on it lasts only as long as the snapshots that have it.
func (s *Store) Unstock(root Digest) (err error) {
	names, _ := fsutil.Names(s.assets)
	for _, name := range names {
		if r := s.readRecord(name); r.Stocked != nil && r.Image != nil && r.Image.Root == root {
			r.Stocked = nil
			err = errors.Join(err, s.writeRecord(name, r))
		}
	}
	return err
}

// stocked returns the blobs of the images that Stock made with the present recipe.
func (s *Store) stocked() (blobs []Digest) {
	names, _ := fsutil.Names(s.assets)
	for _, name := range names {
		if r := s.readRecord(name); r.Stocked != nil && name == pythonRecordWith(cmp.Or(r.Suite, debianSuite), r.Stocked) {
			blobs = append(blobs, r.blobs()...)
		}
	}
	return blobs
}

// EmptyImage returns a root with nothing in it, for a guest whose files are all on its private disk.
func (s *Store) EmptyImage(ctx context.Context) (Image, error) {
	name := recordName("empty")
	if image := s.readRecord(name).Image; image != nil {
		return *image, nil
	}
	root, err := s.putWritten(ctx, func(file *os.File) error { return WriteExt4(strings.NewReader(""), file) })
	if err != nil {
		return Image{}, err
	}
	return Image{Root: root}, s.writeRecord(name, record{Image: &Image{Root: root}})
}
