package files

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"os/user"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// sortedNames is how many names a listing holds in memory. A larger directory comes in sorted runs.
	sortedNames = 50_000
	// walkedNames is the same for a walk, which has a directory open on every level.
	walkedNames = 1024
	knownOwners = 1024
)

// Stat writes one entry. detail is as in a FileOp.
func Stat(name string, follow bool, detail string, output io.Writer) error {
	stat := os.Lstat
	if follow {
		stat = os.Stat
	}
	info, err := stat(name)
	if err != nil {
		return err
	}
	return newDescriber(detail, output).describe(name, info)
}

// List writes an entry for each name in a directory.
func List(dir, detail string, output io.Writer) error {
	d := newDescriber(detail, output)
	return eachChild(dir, sortedNames, d.describe)
}

// eachChild leaves out what vanishes while it runs.
func eachChild(dir string, batch int, visit func(name string, info fs.FileInfo) error) error {
	directory, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return err
	}
	defer directory.Close()
	for {
		names, err := directory.Readdirnames(batch)
		if errors.Is(err, io.EOF) || errors.Is(err, fs.ErrNotExist) {
			return nil
		} else if err != nil {
			return err
		}
		slices.Sort(names)
		for _, name := range names {
			name = path.Join(dir, name)
			info, err := os.Lstat(name)
			if errors.Is(err, fs.ErrNotExist) {
				continue
			} else if err != nil {
				return err
			}
			if err := visit(name, info); err != nil {
				return err
			}
		}
	}
}

type describer struct {
	detail        string
	output        io.Writer
	users, groups nameCache
}

func newDescriber(detail string, output io.Writer) describer {
	return describer{detail, output, nameCache{}, nameCache{}}
}

func (d describer) describe(name string, info fs.FileInfo) error {
	status := info.Sys().(*syscall.Stat_t)
	entry := &wire.FileEntry{
		Path: []byte(name), Mode: status.Mode, Size: info.Size(), ModifiedUnixMicros: info.ModTime().UnixMicro(),
		Owner: d.users.name(status.Uid, userName), Group: d.groups.name(status.Gid, groupName),
	}
	if info.Mode().Type() == fs.ModeSymlink {
		target, _ := os.Readlink(name) // /proc has links that cannot be read
		entry.Target = []byte(target)
	}
	if d.detail != "" {
		entry.Attributes = attributesOf(name, d.detail)
	}
	if d.detail != "" && len(entry.Target) > 0 {
		resolved, _ := filepath.EvalSymlinks(name)
		if info, err := os.Stat(resolved); err == nil {
			entry.Target, entry.Mode = []byte(resolved), info.Sys().(*syscall.Stat_t).Mode
		}
	}
	_, err := protodelim.MarshalTo(d.output, entry)
	return err
}

type nameCache map[uint32]string

func (c nameCache) name(id uint32, lookUp func(id string) string) string {
	name, known := c[id]
	if !known {
		name = lookUp(strconv.FormatUint(uint64(id), 10))
		if name = strings.ToValidUTF8(name[:min(len(name), unix.NAME_MAX)], "?"); len(c) < knownOwners {
			c[id] = name
		}
	}
	return name
}

func userName(id string) string {
	if found, err := user.LookupId(id); err == nil {
		return found.Username
	}
	return id
}

func groupName(id string) string {
	if found, err := user.LookupGroupId(id); err == nil {
		return found.Name
	}
	return id
}
