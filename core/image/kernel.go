package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

// Kernel is a guest kernel in the forms that VMMs and the initramfs need.
type Kernel struct {
	// Release is what uname -r prints.
	Release string `json:"release"`
	// ELF is the uncompressed kernel, which every VMM boots.
	ELF Digest `json:"elf"`
	// BzImage is the kernel as Debian ships it.
	BzImage Digest `json:"bzimage"`
	// Modules is a tar archive of /lib/modules/RELEASE, each module still compressed.
	Modules Digest `json:"modules"`
}

const kernelPackage = "linux-image-6.12-cloud-amd64"

var (
	kernelRecipe = []string{"--variant=extract", "--include=" + kernelPackage}
	kernelRecord = recordName("kernel", append([]string{debianSuite}, kernelRecipe...)...)
)

// Kernel returns the default kernel, if it has been fetched.
func (s *Store) Kernel() (Kernel, error) {
	if kernel := s.readRecord(kernelRecord).Kernel; kernel != nil {
		return *kernel, nil
	}
	return Kernel{}, errdefs.NotFound.Errorf("the guest kernel has not been fetched: run `forkd setup`")
}

// EnsureKernel returns the default kernel, Debian's cloud kernel. It fetches
// the package if need be, and apt checks its signature.
func (s *Store) EnsureKernel(ctx context.Context, opts Options) (Kernel, error) {
	opts.Suite = "" // one kernel serves every release
	return ensure(ctx, s, opts, s.Kernel, func() error {
		var kernel Kernel
		var bzImage []byte
		modules, err := s.putWritten(ctx, func(file *os.File) error {
			return s.bootstrap(ctx, opts, "kernel", kernelRecipe, func(tree io.Reader) (err error) {
				kernel.Release, bzImage, err = splitKernel(tree, file)
				return err
			})
		})
		if err != nil {
			return err
		}
		kernel.Modules = modules
		if kernel.ELF, err = s.putELF(ctx, kernelPackage, bzImage); err != nil {
			return err
		}
		if kernel.BzImage, err = s.put(ctx, bytes.NewReader(bzImage)); err != nil {
			return err
		}
		return s.writeRecord(kernelRecord, record{Kernel: &kernel})
	})
}

// splitKernel returns the kernel in a tar stream of unpacked packages, and writes its
// modules to an archive of their own.
func splitKernel(tree io.Reader, modules io.Writer) (version string, bzImage []byte, err error) {
	out := tar.NewWriter(modules)
	err = tarutil.Each(tree, func(header *tar.Header, content io.Reader) (err error) {
		if header.Typeflag != tar.TypeReg {
			return nil
		}
		name := strings.TrimPrefix(path.Clean("/"+header.Name), "/usr")
		if release, ok := strings.CutPrefix(name, "/boot/vmlinuz-"); ok {
			version = release
			bzImage, err = readAtMost(content, maxKernelBytes)
		} else if inside, ok := strings.CutPrefix(name, "/lib/modules/"); ok {
			_, inside, _ = strings.Cut(inside, "/")
			// No times or owners, so that one package always gives one digest.
			err = tarutil.Write(out, &tar.Header{Name: inside, Size: header.Size, Mode: 0o644}, content)
		}
		if err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
		return nil
	})
	if err == nil && version == "" {
		return "", nil, fmt.Errorf("%s holds no /boot/vmlinuz-*", kernelPackage)
	}
	return version, bzImage, cmp.Or(err, out.Close())
}
