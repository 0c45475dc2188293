package cowdisk

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/layer"
)

const (
	dataSuffix, journalSuffix = ".data", ".blocks"
	// writeBehind bounds what a flush must wait for, since a VMM flushes while its guest is paused.
	writeBehind = 8 << 20
)

// overlay holds what was written between two seals, at the disk's own offsets. The disk's lock guards it.
type overlay struct {
	number  int
	data    *os.File
	journal *journal
	blocks  blockSet
	// discarded are those of its blocks that are holes again. Forgetting them costs only their place in an export.
	discarded blockSet

	// dirty is for the data, grown for the journal, and unlisted for the directory's entries.
	dirty, grown, unlisted bool
	// unqueued counts the bytes written since write-back was last started.
	unqueued int
	// syncErr stays, because the kernel reports lost data only once.
	syncErr error
}

func overlayPath(dir string, number int, suffix string) string {
	return filepath.Join(dir, strconv.Itoa(number)+suffix)
}

// createOverlay starts empty, or as a copy of a template.
func createOverlay(dir string, number int, size int64, template string) (o *overlay, err error) {
	path := overlayPath(dir, number, dataSuffix)
	var extents []layer.Extent
	if template == "" {
		err = layer.Create(path, size, func(*os.File) error { return nil })
	} else if err = layer.Clone(path, template); err == nil {
		extents, err = layer.FileExtents(path)
	}
	if err != nil {
		return nil, err
	}
	o = &overlay{number: number, blocks: blockSet{}, unlisted: true}
	if o.data, err = os.OpenFile(path, os.O_RDWR, 0); err != nil {
		return nil, err
	}
	if o.journal, err = createJournal(overlayPath(dir, number, journalSuffix)); err != nil {
		return nil, errors.Join(err, o.data.Close())
	}
	for _, extent := range extents {
		if err := o.note(extent); err != nil {
			return nil, errors.Join(err, o.close())
		}
	}
	return o, nil
}

// openOverlay returns nil for one that holds nothing.
func openOverlay(dir string, number int, size int64) (*overlay, error) {
	journal, extents, unsynced, err := openJournal(overlayPath(dir, number, journalSuffix), size)
	if err != nil {
		return nil, err
	}
	if len(extents) == 0 {
		return nil, journal.file.Close()
	}
	o := &overlay{number: number, journal: journal, blocks: blockSet{}, dirty: unsynced, grown: unsynced, unlisted: unsynced}
	if o.data, err = os.Open(overlayPath(dir, number, dataSuffix)); err != nil {
		return nil, errors.Join(err, journal.file.Close())
	}
	for _, extent := range extents {
		o.blocks.add(extent)
	}
	return o, nil
}

// write must fill each block that the overlay does not hold yet.
func (o *overlay) write(data []byte, offset int64) error {
	if _, err := o.data.WriteAt(data, offset); err != nil {
		return err
	}
	o.discarded.remove(layer.Extent{Offset: offset, Length: int64(len(data))})
	if o.unqueued += len(data); o.unqueued >= writeBehind {
		o.unqueued = 0
		go func() {
			_ = fsutil.WithDescriptor(o.data, func(fd int) error { return unix.SyncFileRange(fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) })
		}()
	}
	return o.note(layer.Extent{Offset: offset, Length: int64(len(data))})
}

func (o *overlay) note(written layer.Extent) error {
	o.dirty = true
	if o.blocks.hasAll(written) {
		return nil
	}
	if err := o.journal.append(written.Offset, written.Length); err != nil {
		return err
	}
	o.grown = true
	o.blocks.add(written)
	return nil
}

func (o *overlay) close() error { return errors.Join(o.data.Close(), o.journal.file.Close()) }
