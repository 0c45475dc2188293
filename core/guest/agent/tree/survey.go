package tree

import (
	"context"
	"io"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/agent/files"
	"github.com/forkd/forkd/core/guest/ignore"
	"github.com/forkd/forkd/core/guest/wire"
)

type surveyor struct {
	Disk
	ctx         context.Context
	root        string
	output      io.Writer
	excluded    ignore.Rules
	named, deep map[string]bool
	openIgnored bool
	// untimed is for tmpfs, where a write through a mapping may never move a file's times.
	untimed bool
}

func setOf(names [][]byte) map[string]bool {
	set := map[string]bool{}
	for _, name := range names {
		set[string(name)] = true
	}
	return set
}

func (d Disk) survey(ctx context.Context, root string, op *wire.FileOp, output io.Writer) error {
	entry, err := describe(root)
	if entry == nil {
		return err
	}
	var system unix.Statfs_t
	if err := unix.Statfs(root, &system); err != nil {
		return err
	} else if kindOf(entry) != unix.S_IFDIR {
		return files.Refuse(unix.ENOTDIR, "%s is a file, and a diff or a merge takes a directory", root)
	} else if system.Type == unix.FUSE_SUPER_MAGIC || system.Blocks == 0 {
		return files.Refuse(unix.EINVAL, "%s is a volume or the kernel's, and so in no snapshot", root)
	}
	s := surveyor{
		Disk: d, ctx: ctx, root: root, output: output, excluded: ignore.Excluding(op.GetExclude()),
		named: setOf(op.GetNames()), deep: setOf(op.GetDeep()), openIgnored: op.GetOpenIgnored(), untimed: system.Type == unix.TMPFS_MAGIC,
	}
	whole := d.Written == "" || topOf(root) != "/"
	for above := path.Dir(root); above != "/" && !whole; above = path.Dir(above) {
		_, whole = d.history(above)
	}
	entry.Passed = wire.Passed_PASSED_NOT
	return s.directory("", entry, repositoryAbove(root), whole)
}

// topOf returns the mount point that a path lies on.
func topOf(name string) string {
	for ; name != "/"; name = path.Dir(name) {
		if entry, _ := describe(name); kindOf(entry) == unix.S_IFDIR && entry.GetPassed() == wire.Passed_PASSED_FOREIGN {
			break
		}
	}
	return name
}

// history says whether anything was ever written in a directory, and whether it is one of the image's under another name.
func (d Disk) history(directory string) (written, moved bool) {
	_, err := unix.Lgetxattr(d.Written+directory+"/.", "trusted.overlay.redirect", nil)
	return !isAbsent(err), err == nil
}

// directory sends a directory and what is in it. With whole, the image's directories are opened too.
func (s *surveyor) directory(name string, entry *wire.TreeEntry, repo repository, whole bool) error {
	full := path.Join(s.root, name)
	if whole = whole || s.deep[name]; !whole {
		var written bool
		if written, whole = s.history(full); !written && !s.named[name] {
			entry.Passed = wire.Passed_PASSED_IMAGE
			return send(s.output, name, entry)
		}
	}
	dir, err := open(full, unix.O_DIRECTORY)
	if isAbsent(err) {
		return nil
	} else if err != nil {
		return err
	}
	defer dir.Close()
	bases, err := dir.Readdirnames(0)
	if err == nil {
		err = send(s.output, name, entry)
	}
	repo = repo.enter(full, slices.Contains(bases, ".git"), slices.Contains(bases, ".gitignore"))
	for i := 0; i < len(bases) && err == nil; i++ {
		if entry, err = describeAt(dir, bases[i]); entry != nil {
			err = s.visit(path.Join(name, bases[i]), entry, repo, whole)
		}
	}
	return err
}

func (s *surveyor) visit(name string, entry *wire.TreeEntry, repo repository, whole bool) error {
	isDir := kindOf(entry) == unix.S_IFDIR
	if err := s.ctx.Err(); err != nil || s.excluded.Match(name, isDir) {
		return err
	}
	if entry.GetPassed() == wire.Passed_PASSED_NOT {
		var skip bool
		if repo, skip = repo.judge(path.Join(s.root, name), isDir); skip && (!s.openIgnored || !s.named[name]) {
			entry.Passed = wire.Passed_PASSED_IGNORED
		} else if isDir {
			return s.directory(name, entry, repo, whole)
		} else if s.untimed {
			entry.ChangedUnixNanos = time.Now().UnixNano()
		}
	}
	return send(s.output, name, entry)
}
