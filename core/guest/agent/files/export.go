package files

import (
	"archive/tar"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"
)

// PathFileName is the .pth file by which the guest's Pythons find the module forkd.
const PathFileName = "forkd-guest.pth"

// Export writes a tar of all that a pattern matches, under their whole paths, with hard links and extended attributes.
// A match that is a link is followed. What the agent has added to the image is left out.
func Export(ctx context.Context, pattern string, output io.Writer) error {
	matches, err := filepath.Glob(pattern)
	if err != nil {
		return Refuse(unix.EINVAL, "%s: %v", pattern, err)
	}
	archive := tar.NewWriter(output)
	for _, match := range matches {
		target, err := filepath.EvalSymlinks(match)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		}
		var info fs.FileInfo
		if err == nil {
			info, err = os.Lstat(target)
		}
		if err == nil {
			w := archiver(ctx, archive)
			w.image = &imageWalk{linked: map[[2]uint64]string{}}
			err = w.visit(target, path.Join(".", match), info)
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}

// imageWalk is the state of a walk that keeps all that an image's layer can hold.
type imageWalk struct {
	// linked has the first name of each file that has several, by device and inode.
	linked map[[2]uint64]string
}

// isAgents reports whether a file is one that the agent has added.
func isAgents(name string, info fs.FileInfo) bool {
	if info.Mode().Type() == fs.ModeSymlink {
		target, _ := os.Readlink(name)
		return strings.HasPrefix(target, agentDir+"/")
	}
	return name == agentDir || path.Base(name) == PathFileName
}

// describe completes a header, and may make it that of a hard link.
func (w *imageWalk) describe(name string, status *syscall.Stat_t, header *tar.Header) {
	kind := status.Mode & unix.S_IFMT
	if id := [2]uint64{status.Dev, status.Ino}; kind == unix.S_IFREG && status.Nlink > 1 {
		if first, seen := w.linked[id]; seen {
			header.Typeflag, header.Linkname = tar.TypeLink, first
			return
		}
		w.linked[id] = header.Name
	}
	if kind != unix.S_IFREG && kind != unix.S_IFDIR {
		return
	}
	for _, attribute := range attributeNames(name, "") {
		value := make([]byte, 64<<10)
		if size, err := unix.Getxattr(name, attribute, value); err == nil {
			if header.PAXRecords == nil {
				header.PAXRecords = map[string]string{}
			}
			header.PAXRecords[xattrRecord+attribute] = string(value[:size])
		}
	}
}
