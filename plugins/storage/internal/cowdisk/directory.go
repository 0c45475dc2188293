package cowdisk

import (
	"bytes"
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
)

const (
	recordFile = "disk.json"
	format     = 1
)

type record struct {
	Format int      `json:"format"`
	Size   int64    `json:"size"`
	Chain  []string `json:"chain"`
	// First is the number of the oldest overlay that the chain does not include.
	First int `json:"first"`
}

// Exists reports whether dir holds a disk that was created to the end. A power cut before
// its first Sync can leave the record empty, or all zeros.
func Exists(dir string) bool {
	content, err := os.ReadFile(filepath.Join(dir, recordFile))
	return len(bytes.Trim(content, "\x00")) > 0 || (err != nil && !errors.Is(err, os.ErrNotExist))
}

// Create makes a disk that reads as base, the content of chain, or as a copy of
// the template if there is one. It syncs nothing. The disk owns base, even if this fails.
func Create(dir string, size int64, chain []string, base Base, template string) (*Disk, error) {
	d := &Disk{dir: dir, size: size, base: base}
	if err := d.create(chain, template); err != nil {
		return nil, errors.Join(err, d.Close(), os.RemoveAll(dir))
	}
	return d, nil
}

func (d *Disk) create(chain []string, template string) error {
	if err := errors.Join(os.RemoveAll(d.dir), os.Mkdir(d.dir, 0o700)); err != nil {
		return err
	}
	if template != "" {
		copied, err := createOverlay(d.dir, d.current, d.size, template)
		if err != nil {
			return err
		}
		d.overlays = append(d.overlays, copied)
	}
	return fsutil.ReplaceJSON(filepath.Join(d.dir, recordFile), record{Format: format, Size: d.size, Chain: chain})
}

// Reuse is Create for a dir that has the record of a disk which was Pristine, on the same chain.
func Reuse(dir string, size int64, base Base) *Disk { return &Disk{dir: dir, size: size, base: base} }

// Load opens a disk that an earlier process left, however that ended.
func Load(dir string, openBase func(chain []string) (Base, error)) (*Disk, error) {
	var stored record
	if err := fsutil.ReadJSON(filepath.Join(dir, recordFile), &stored); err != nil {
		return nil, err
	}
	if err := fsutil.CheckFormat("disk "+filepath.Base(dir), stored.Format, format); err != nil {
		return nil, err
	}
	base, err := openBase(stored.Chain)
	if err != nil {
		return nil, err
	}
	d := &Disk{dir: dir, size: stored.Size, base: base, current: stored.First}
	if err := d.load(stored.First); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

func (d *Disk) load(first int) error {
	files, err := numberedFiles(d.dir)
	if err != nil {
		return err
	}
	for _, file := range files {
		if file.number < first {
			continue
		}
		// Old overlays take no more writes: their journals may have entries that are not trusted.
		d.current = file.number + 1
		if name, isSeal := strings.CutPrefix(file.suffix, sealSuffix); isSeal {
			d.seals = append(d.seals, seal{name, file.number})
		} else if file.suffix == journalSuffix {
			o, err := openOverlay(d.dir, file.number, d.size)
			if err != nil {
				return err
			}
			if o != nil {
				d.overlays = append(d.overlays, o)
			}
		}
	}
	return nil
}

type numberedFile struct {
	number int
	suffix string
}

// numberedFiles lists the files of overlays and seals, in order.
func numberedFiles(dir string) ([]numberedFile, error) {
	names, err := fsutil.Names(dir)
	var files []numberedFile
	for _, name := range names {
		suffix := filepath.Ext(name)
		if number, err := strconv.Atoi(strings.TrimSuffix(name, suffix)); err == nil {
			files = append(files, numberedFile{number, suffix})
		}
	}
	slices.SortFunc(files, func(a, b numberedFile) int { return cmp.Compare(a.number, b.number) })
	return files, err
}

// removeFilesBelow leaves the seal at first itself, so that its rebase can be repeated.
func removeFilesBelow(dir string, first int) error {
	files, err := numberedFiles(dir)
	for _, file := range files {
		if file.number < first {
			err = errors.Join(err, os.Remove(overlayPath(dir, file.number, file.suffix)))
		}
	}
	return err
}
