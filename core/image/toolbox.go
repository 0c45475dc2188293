package image

import (
	"cmp"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/base/host"
)

const (
	defaultMirror = "http://ftp.debian.org/debian"
	certificates  = "etc/ssl/certs/ca-certificates.crt"
)

// hostFiles are what the tools need of the host to reach its mirror, each with the places where it may be.
var hostFiles = map[string][]string{
	"etc/resolv.conf": {"/etc/resolv.conf"},
	"etc/hosts":       {"/etc/hosts"},
	certificates:      {os.Getenv("SSL_CERT_FILE"), "/" + certificates, "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"},
}

//go:embed toolbox.sh
var enterToolbox string

// toolbox runs apt and mmdebstrap for one job in a workspace. On a host that lacks them, the workspace
// gets copies from Debian, and is the root directory of each command.
type toolbox struct {
	workspace *os.File
	isFetched bool
}

// hasOwnTools is false also for a keyring that is too old, as Ubuntu 22.04's is.
func hasOwnTools() bool { return hasTools("mmdebstrap") && hasReleaseKey(debianKeyring) }

// withToolbox removes the workspace afterwards.
func (s *Store) withToolbox(ctx context.Context, opts Options, use func(toolbox) error) error {
	workspace, err := s.newWorkspace()
	if err != nil {
		return err
	}
	defer func() {
		if err := removeWorkspace(workspace.Name()); err != nil {
			opts.report("could not clear the build directory: " + err.Error())
		}
		workspace.Close()
	}()
	tools := toolbox{workspace, !hasOwnTools()}
	if tools.isFetched {
		if err := CheckBuildTools(); err != nil {
			return err
		}
		opts.report("fetching Debian's build tools")
		if err := tools.fetch(ctx, cmp.Or(opts.DebianMirror, defaultMirror)); err != nil {
			return fmt.Errorf("could not fetch Debian's build tools: %w", err)
		}
	}
	return use(tools)
}

func (t toolbox) fetch(ctx context.Context, mirror string) error {
	archive, err := openDebArchive(ctx, mirror)
	if err != nil {
		return err
	}
	names, err := archive.closure("apt", "debian-archive-keyring", "mmdebstrap", "mount", "perl")
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(t.workspace.Name())
	if err != nil {
		return err
	}
	defer root.Close()
	group, fetching := errgroup.WithContext(ctx)
	group.SetLimit(4)
	for _, name := range names {
		group.Go(func() error { return archive.extract(fetching, name, root) })
	}
	errs := []error{group.Wait(), root.MkdirAll(path.Dir(certificates), 0o755), root.WriteFile("etc/passwd", []byte("root:x:0:0::/root:/bin/sh\n"), 0o644)}
	for name, places := range hostFiles {
		for _, place := range places {
			if content, err := os.ReadFile(place); err == nil {
				errs = append(errs, root.WriteFile(name, content, 0o644))
				break
			}
		}
	}
	return errors.Join(errs...)
}

// scratch is a directory in the workspace, as this process and as the tools name it.
func (t toolbox) scratch() (outside, inside string) {
	if t.isFetched {
		return t.workspace.Name() + "/tmp", "/tmp"
	}
	return t.workspace.Name(), t.workspace.Name()
}

// command leads a process group, and holds the workspace's lock.
func (t toolbox) command(env []string, program string, args ...string) *exec.Cmd {
	var cmd *exec.Cmd
	if t.isFetched {
		cmd = asRoot(enterToolbox, append([]string{t.workspace.Name(), program}, args...)...)
	} else {
		found, _ := host.FindProgram("", program)
		cmd = exec.Command(cmp.Or(found, program), args...)
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	cmd.Env, cmd.Dir, cmd.ExtraFiles, cmd.SysProcAttr.Setsid = toolEnvironment(env...), "/", []*os.File{t.workspace}, true
	return cmd
}
