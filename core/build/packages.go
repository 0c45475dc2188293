package build

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

const debsDir = "/var/cache/forkd-packages"

// With no sources, the guest's apt only puts the files in order for dpkg.
var installDebs = []string{
	"apt-get", "install", "--yes", "--quiet", "--no-install-recommends", "--no-remove", "--allow-downgrades",
	"-o", "Dir::Etc::SourceList=/dev/null", "-o", "Dir::Etc::SourceParts=/dev/null", "-o", "Dir::Cache::pkgcache=", "-o", "Dir::Cache::srcpkgcache=",
	"-o", "Dpkg::Use-Pty=0", "-o", "Dpkg::Options::=--force-confold", "-o", "Dpkg::Options::=--force-unsafe-io",
}

// installPackages downloads on the host what the guest lacks, and installs it in the guest.
func (j *job) installPackages(ctx context.Context, g *guest.Client) error {
	system, err := describeSystem(ctx, g)
	if err != nil {
		return err
	}
	var files []string
	err = j.service.catalog.Images.FetchPackages(ctx, j.imageOptions(), system, j.Packages, func(debs fs.FS) (err error) {
		if files, err = fs.Glob(debs, "*.deb"); err != nil || len(files) == 0 {
			return err
		}
		return extract(ctx, g, debsDir, guest.ExtractOptions{}, func(w io.Writer) error {
			archive := tar.NewWriter(w)
			for _, name := range files {
				if err := addFile(archive, debs, name); err != nil {
					return err
				}
			}
			return archive.Close()
		})
	})
	if err != nil || len(files) == 0 {
		return err
	}
	command := guest.Command{
		Args: append([]string{}, installDebs...), Dir: "/", Timeout: recipe.StepTimeout,
		Env: guest.MergeEnv(j.inherited.Env, map[string]string{"DEBIAN_FRONTEND": "noninteractive", "PATH": wire.DefaultPath}),
	}
	for _, name := range files {
		command.Args = append(command.Args, path.Join(debsDir, name))
	}
	output := &recipe.Output{Log: j.log}
	exit, err := g.Run(ctx, command, output.Sink())
	if err := output.Verdict("installing the packages", exit, err); err != nil {
		return err
	}
	return g.Remove(ctx, guest.Path{Name: debsDir})
}

func addFile(archive *tar.Writer, files fs.FS, name string) error {
	file, err := files.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	info, err := file.Stat()
	if err != nil {
		return err
	}
	return tarutil.Write(archive, &tar.Header{Name: name, Size: info.Size(), Mode: 0o644, ModTime: info.ModTime()}, file)
}

func describeSystem(ctx context.Context, g *guest.Client) (image.System, error) {
	release, err := readGuestFile(ctx, g, "/etc/os-release")
	if err != nil {
		return image.System{}, err
	}
	system, err := image.IdentifySystem(string(release))
	if err != nil {
		return system, err
	}
	var statusErr error
	system.Status, statusErr = readGuestFile(ctx, g, "/var/lib/dpkg/status")
	system.Keyring, err = readGuestFile(ctx, g, system.KeyringPath())
	if err := errors.Join(statusErr, err); err != nil {
		return system, err
	}
	if len(system.Status) == 0 || len(system.Keyring) == 0 {
		return system, errdefs.Unsupported.Errorf("packages needs a base that has apt, and this %s %s lacks dpkg's status or %s", system.ID, system.Suite, system.KeyringPath())
	}
	return system, nil
}
