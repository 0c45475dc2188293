// Package gitrepo copies a git repository into a sandbox, and brings what was done there back as branches.
//
// Only packs cross, and git checks those that come from a guest. The working tree, the index and HEAD are never written.
package gitrepo

import (
	"bytes"
	"context"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

// checkOut takes the commit, the kind of its hash, and the copy's path or "". It prints that path.
//
//go:embed check_out.sh
var checkOut string

// The Python client has the same scripts.
const (
	packPath = "/tmp/forkd-repo.pack"
	// $2 is the message.
	packUp = `set -e; git add -A; git diff --cached --quiet || git commit -q --no-verify -m "$2"
printf 'HEAD\n^%s\n' "$1" | git pack-objects -q --revs --stdout >` + packPath + `; git rev-parse HEAD`
	maxPack = "1073741824"
)

// Repo is a repository on this machine.
type Repo struct {
	dir, hashKind string
	// base is HEAD, or a commit on it of the changes that are not committed.
	base string
}

// Open finds the repository that dir is in, and notes its files as they are now.
func Open(ctx context.Context, dir string) (*Repo, error) {
	r := &Repo{dir: dir}
	top, err := r.git(ctx, nil, nil, "rev-parse", "--show-toplevel")
	if err != nil {
		return nil, errdefs.Invalid.Errorf("%s: %w", dir, err)
	}
	r.dir = top
	if r.base, err = r.git(ctx, nil, nil, "rev-parse", "--verify", "HEAD"); err != nil {
		return nil, errdefs.Invalid.Errorf("the repository %s has no commit yet", top)
	}
	if r.hashKind, err = r.git(ctx, nil, nil, "rev-parse", "--show-object-format"); err != nil {
		return nil, err
	}
	return r, r.includeUncommitted(ctx)
}

func (r *Repo) includeUncommitted(ctx context.Context) error {
	scratch, err := os.MkdirTemp("", "forkd-index-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	env := []string{
		"GIT_INDEX_FILE=" + filepath.Join(scratch, "index"),
		"GIT_AUTHOR_NAME=forkd", "GIT_AUTHOR_EMAIL=forkd@localhost", "GIT_COMMITTER_NAME=forkd", "GIT_COMMITTER_EMAIL=forkd@localhost",
	}
	var committed, present string
	for _, args := range [][]string{{"read-tree", r.base}, {"write-tree"}, {"add", "-A"}, {"write-tree"}} {
		tree, err := r.git(ctx, env, nil, args...)
		if err != nil {
			return err
		} else if tree != "" {
			committed, present = present, tree
		}
	}
	if present != committed {
		r.base, err = r.git(ctx, env, nil, "commit-tree", "--no-gpg-sign", "-p", r.base, "-m", "Changes that were not committed", present)
	}
	return err
}

func (r *Repo) git(ctx context.Context, env []string, stdin io.Reader, args ...string) (string, error) {
	var stdout bytes.Buffer
	err := r.pipe(ctx, env, stdin, &stdout, args...)
	return strings.TrimRight(stdout.String(), "\r\n"), err
}

func (r *Repo) pipe(ctx context.Context, env []string, stdin io.Reader, stdout io.Writer, args ...string) error {
	var stderr bytes.Buffer
	cmd := exec.CommandContext(ctx, "git", append([]string{"-C", r.dir}, args...)...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = append(os.Environ(), env...), stdin, stdout, &stderr
	if err := cmd.Run(); err != nil {
		return fmt.Errorf("git %s: %w: %s", args[0], err, strings.TrimSpace(stderr.String()))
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

func (g Guest) run(ctx context.Context, script string, args ...string) (string, error) {
	request := api.ExecRequest{Args: append([]string{"/bin/sh", "-c", script, "sh"}, args...), Cwd: g.Dir, User: g.User, TimeoutSecs: new(0.0)}
	result, err := g.Exec(ctx, g.Sandbox, request)
	if err == nil && result.ExitCode != 0 {
		err = fmt.Errorf("git in the sandbox: %.1000s", strings.TrimSpace(result.Stderr))
	}
	return strings.TrimSpace(result.Stdout), err
}

// CopyTo checks the files out at path, without their history, and returns the absolute path.
// With none, that is the working directory if it holds this project already, and else "repo" in it.
func (r *Repo) CopyTo(ctx context.Context, g Guest, path string) (string, error) {
	objects, err := r.git(ctx, nil, nil, "rev-list", "--objects", "--no-walk", "--no-object-names", r.base)
	if err != nil {
		return "", err
	}
	pack, packer := io.Pipe()
	defer pack.Close()
	go func() {
		packer.CloseWithError(r.pipe(ctx, nil, strings.NewReader(objects+"\n"), packer, "pack-objects", "-q", "--stdout"))
	}()
	if err := g.Files(g.Sandbox, g.User).Write(ctx, packPath, 0, pack); err != nil {
		return "", err
	}
	return g.run(ctx, checkOut, r.base, r.hashKind, path)
}

var hash = regexp.MustCompile(`^[0-9a-f]{40,64}$`)

// Fetch commits what has changed in a copy, and makes that a new branch here.
func (r *Repo) Fetch(ctx context.Context, g Guest, branch, message string) error {
	head, err := g.run(ctx, packUp, r.base, message)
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
	if _, err = r.git(ctx, nil, pack, "index-pack", "--stdin", "--strict", "--max-input-size="+maxPack); err == nil {
		_, err = r.git(ctx, nil, nil, "branch", "--no-track", branch, head)
	}
	return err
}
