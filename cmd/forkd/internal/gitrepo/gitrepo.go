// Package gitrepo copies a git repository into a sandbox, and brings what was done there back as branches.
//
// The work is in two scripts that the Python client runs too. This package only carries packs between them.
package gitrepo

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os/exec"
	"regexp"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/python"
)

const packPath = "/tmp/forkd-repo.pack"

// Repo is a repository on this machine.
type Repo struct {
	dir string
	// base is HEAD, or a commit on it of the changes that are not committed.
	base string
}

// Open finds the repository that dir is in, and notes its files as they are now.
func Open(ctx context.Context, dir string) (r *Repo, err error) {
	r = &Repo{dir: dir}
	if r.dir, err = r.output(ctx, "rev-parse", "--show-toplevel"); err == nil {
		r.base, err = r.output(ctx, "forkd-host", "base")
	}
	if err != nil {
		return nil, errdefs.Invalid.Errorf("%w", err)
	}
	return r, nil
}

func (r *Repo) output(ctx context.Context, args ...string) (string, error) {
	var stdout bytes.Buffer
	err := r.git(ctx, nil, &stdout, args...)
	return strings.TrimRight(stdout.String(), "\r\n"), err
}

func (r *Repo) git(ctx context.Context, stdin io.Reader, stdout io.Writer, args ...string) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "git", append([]string{"-C", r.dir, "-c", "alias.forkd-host=!" + python.GitHost}, args...)...)
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, stdout, &stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("git in %s: %w: %s", r.dir, err, strings.TrimSpace(stderr.String()))
	}
	return nil
}

// Guest is where a copy is worked on.
type Guest struct {
	*client.Client
	Sandbox, User string
	// Dir is the copy's directory, once there is one.
	Dir string
}

func (r *Repo) runIn(ctx context.Context, g Guest, function, argument string) (string, error) {
	args := []string{"/bin/sh", "-c", python.GitGuest, "sh", packPath, r.base, function, argument}
	request := api.ExecRequest{Args: args, Cwd: g.Dir, User: g.User, TimeoutSecs: new(0.0)}
	result, err := g.Exec(ctx, g.Sandbox, request)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("git in the sandbox: %.1000s", strings.TrimSpace(result.Stderr))
	}
	return strings.TrimSpace(result.Stdout), err
}

// CopyTo checks the files out at path, without their history, and returns the absolute path.
// With none, that is the working directory if it holds this project already, and else "repo" in it.
func (r *Repo) CopyTo(ctx context.Context, g Guest, path string) (string, error) {
	pack, packer := io.Pipe()
	defer pack.Close()
	go func() {
		packer.CloseWithError(r.git(ctx, nil, packer, "forkd-host", "pack", r.base))
	}()
	if err := g.Files(g.Sandbox, g.User).Write(ctx, packPath, 0, pack); err != nil {
		return "", err
	}
	return r.runIn(ctx, g, "check_out", path)
}

var hash = regexp.MustCompile(`^[0-9a-f]{40,64}$`)

// Fetch commits what has changed in a copy, and makes that a new branch here.
func (r *Repo) Fetch(ctx context.Context, g Guest, branch, message string) error {
	head, err := r.runIn(ctx, g, "pack_changes", message)
	if err != nil {
		return err
	} else if !hash.MatchString(head) {
		return errors.New("git in the sandbox named no commit")
	}
	pack, err := g.Files(g.Sandbox, g.User).Open(ctx, packPath)
	if err != nil {
		return err
	}
	defer pack.Close()
	return r.git(ctx, pack, nil, "forkd-host", "add_branch", branch, head)
}
