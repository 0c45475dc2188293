package image

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/base/fsutil"
)

// A workspace is the directory in which mmdebstrap assembles a system. It is
// outside the data directory, which is private, because a plain user's build runs
// under subordinate ids that must be able to reach it.

func workspaceParent() string {
	for _, dir := range []string{os.Getenv("TMPDIR"), "/var/tmp"} {
		if filepath.IsAbs(dir) && usableForBuilds(dir) {
			return dir
		}
	}
	return "/tmp"
}

func usableForBuilds(dir string) bool {
	const writeAndSearch = 3
	if syscall.Access(dir, writeAndSearch) != nil {
		return false
	}
	for ; os.Geteuid() != 0 && dir != "/"; dir = filepath.Dir(dir) {
		if info, err := os.Stat(dir); err != nil || info.Mode()&0o001 == 0 {
			return false
		}
	}
	return true
}

// workspacePrefix lets a later run find the workspaces of this store alone.
func (s *Store) workspacePrefix() string {
	sum := sha256.Sum256([]byte(s.assets))
	return fmt.Sprintf("forkd-build-%x-", sum[:6])
}

// newWorkspace returns a new workspace, open and locked.
func (s *Store) newWorkspace() (*os.File, error) {
	path, err := os.MkdirTemp(workspaceParent(), s.workspacePrefix())
	if err != nil {
		return nil, fmt.Errorf("create a directory to build in (TMPDIR chooses where): %w", err)
	}
	if err := os.Chmod(path, 0o755); err != nil {
		return nil, errors.Join(err, os.Remove(path))
	}
	return fsutil.TryLock(path)
}

func (s *Store) removeAbandonedWorkspaces() error {
	parent := workspaceParent()
	names, err := fs.Glob(os.DirFS(parent), s.workspacePrefix()+"*")
	for _, name := range names {
		if path := filepath.Join(parent, name); isOwnDir(path) {
			// An mmdebstrap that outlived its parent still holds the lock.
			err = errors.Join(err, ifUnlocked(path, func() error { return removeWorkspace(path) }))
		}
	}
	return err
}

func isOwnDir(path string) bool {
	var stat syscall.Stat_t
	return syscall.Lstat(path, &stat) == nil && stat.Mode&syscall.S_IFMT == syscall.S_IFDIR && int(stat.Uid) == os.Geteuid()
}

func removeWorkspace(path string) error {
	if os.Remove(path) == nil {
		return nil
	}
	// Builds mount in a namespace of their own, so none is expected here. But
	// deleting through a bind mount of /dev would wreck the host.
	mount, err := mountBeneath(path)
	if err != nil {
		return err
	}
	if mount != "" {
		return fmt.Errorf("%s was kept because %s is mounted: unmount it and remove the directory", path, mount)
	}
	if err := os.RemoveAll(path); !errors.Is(err, fs.ErrPermission) {
		return err
	}
	// The files belong to subordinate ids. The outcome shows in the last step.
	remove := asRoot(`rm -rf --one-file-system -- "$1"`, path)
	if hasOwnTools() {
		remove = toolbox{}.command(nil, "mmdebstrap", "--unshare-helper", "rm", "-rf", "--one-file-system", "--", path)
	}
	_ = remove.Run()
	return os.RemoveAll(path)
}

// mountBeneath returns a mount point at or under directory, or "".
func mountBeneath(dir string) (string, error) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return "", err
	}
	table, err := os.ReadFile(mountTable)
	if err != nil {
		return "", err
	}
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	for line := range strings.Lines(string(table)) {
		if fields := strings.Split(line, " "); len(fields) > 1 {
			if point := unescape.Replace(fields[1]); strings.HasPrefix(point+"/", dir+"/") {
				return point, nil
			}
		}
	}
	return "", nil
}
