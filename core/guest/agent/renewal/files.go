package renewal

import (
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sys/unix"
)

// sharedFile is a shared mapping of a file on a disk.
type sharedFile struct {
	// link leads to the file, whatever its name is by now.
	link     string
	writable bool
}

// findSharedFiles leaves out tmpfs, and volumes, which may not be served yet. Neither has a device.
func (p *process) findSharedFiles(mappings []mapping) (files []*sharedFile) {
	var root unix.Stat_t
	_ = unix.Stat("/", &root)
	for _, m := range mappings {
		if strings.HasSuffix(m.permissions, "s") && !m.isCharsetCache && (m.device == root.Dev || unix.Major(m.device) != 0) {
			if file := (&sharedFile{link: p.path(fmt.Sprintf("map_files/%x-%x", m.start, m.end))}); file.refresh() {
				files = append(files, file)
			}
		}
	}
	return files
}

// refresh reports false if the mapping is gone. The link's mode is how the file was opened, which mprotect cannot exceed.
func (f *sharedFile) refresh() bool {
	var link unix.Stat_t
	err := unix.Lstat(f.link, &link)
	f.writable = link.Mode&unix.S_IWUSR != 0
	return err == nil
}

// markSharedFiles moves the ctime of each file that is mapped for writing. The kernel moves it only at the first
// write to a clean page, so a diff would miss what is written to a page that was dirty in the snapshot.
func (p *process) markSharedFiles() (err error) {
	for _, file := range p.shared {
		if file.writable {
			accessed := []unix.Timespec{{Nsec: unix.UTIME_NOW}, {Nsec: unix.UTIME_OMIT}}
			err = errors.Join(err, unix.UtimesNanoAt(unix.AT_FDCWD, file.link, accessed, 0))
		}
	}
	return err
}
