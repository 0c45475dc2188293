package pack

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
)

// The space for a layer's directory and index, and for each extent in the index.
const (
	layerOverhead  = 2 * pageSize
	extentOverhead = 32
)

// Extract verifies the rest of the pack as it writes it, durably, into the empty
// directory dir, which the caller removes on failure. Blobs that have reports are
// verified but not written, and are absent from the result. It can be called once.
func (r *Reader) Extract(ctx context.Context, dir string, have func(image.Digest) bool) (Contents, error) {
	c := Contents{Manifest: r.Manifest, State: filepath.Join(dir, stateName), Blobs: map[image.Digest]string{}}
	for i, blob := range r.header.Blobs {
		if have == nil || !have(blob.digest()) {
			c.Blobs[blob.digest()] = filepath.Join(dir, fmt.Sprintf("blob-%d", i))
		}
	}
	if err := checkSpace(dir, r.Space(have)); err != nil {
		return Contents{}, err
	}
	if err := r.extractFile(ctx, stateName, r.header.State, c.State); err != nil {
		return Contents{}, err
	}
	for i := range r.header.Layers {
		l, err := r.extractLayer(ctx, i, filepath.Join(dir, layerDir(i)))
		if err != nil {
			return Contents{}, err
		}
		c.Layers = append(c.Layers, l)
	}
	if err := r.extractBlobs(ctx, c.Blobs); err != nil {
		return Contents{}, err
	}
	if err := r.archive.expectEnd(); err != nil {
		return Contents{}, err
	}
	return c, fsutil.Sync(dir)
}

// Carries reports whether the pack has a blob, which Extract will verify.
func (r *Reader) Carries(blob image.Digest) bool {
	return slices.ContainsFunc(r.header.Blobs, func(declared entry) bool { return declared.digest() == blob })
}

// Space is the most that Extract can take on disk.
func (r *Reader) Space(have func(image.Digest) bool) int64 {
	h := r.header
	total := h.State.Space
	for _, parts := range h.Layers {
		total += layerOverhead
		for _, part := range parts {
			total += part.Space + part.Extents*extentOverhead
		}
	}
	for _, blob := range h.Blobs {
		if have == nil || !have(blob.digest()) {
			total += blob.Space
		}
	}
	return total
}

func checkSpace(dir string, needed int64) error {
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return &os.PathError{Op: "statfs", Path: dir, Err: err}
	}
	// A file system with no fixed size reports no blocks.
	if free := stat.Bavail * uint64(stat.Bsize); stat.Blocks > 0 && uint64(needed) > free {
		return errdefs.DiskFull.Errorf("the pack needs %d MiB of disk space, and %d MiB are free", (needed+1<<20-1)>>20, free>>20)
	}
	return nil
}

func (r *Reader) extractBlobs(ctx context.Context, wanted map[image.Digest]string) error {
	for _, blob := range r.header.Blobs {
		var err error
		if path := wanted[blob.digest()]; path != "" {
			err = r.extractFile(ctx, blobName(blob), blob, path)
		} else {
			err = r.archive.entry(blobName(blob), blob, func() error { return r.archive.copy(ctx, io.Discard, blob.Size) })
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// store makes a synced file of size bytes from the next entry, which decode reads.
func (r *Reader) store(name string, declared entry, path string, size int64, decode func(*fsutil.SparseWriter) error) error {
	return layer.Create(path, size, func(file *os.File) error {
		target := &fsutil.SparseWriter{File: &boundedFile{file: file, name: name, space: declared.Space}}
		if err := r.archive.entry(name, declared, func() error { return decode(target) }); err != nil {
			return err
		}
		return file.Sync()
	})
}

func (r *Reader) extractFile(ctx context.Context, name string, declared entry, path string) error {
	return r.store(name, declared, path, declared.Size, func(target *fsutil.SparseWriter) error {
		return r.archive.copy(ctx, target, declared.Size)
	})
}

func (r *Reader) extractLayer(ctx context.Context, index int, dir string) (*layer.Layer, error) {
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	l := &layer.Layer{Dir: dir, Parts: map[layer.Part]layer.Content{}}
	for _, part := range layer.Parts {
		declared := r.header.Layers[index][part]
		content := layer.Content{Size: declared.FullSize, SHA256: declared.SHA256}
		err := r.store(partName(index, part), declared.entry, l.Path(part), content.Size, func(target *fsutil.SparseWriter) (err error) {
			content.Extents, err = r.readExtents(ctx, partName(index, part), declared, target)
			return err
		})
		if err != nil {
			return nil, err
		}
		l.Parts[part] = content
	}
	// Layer.Persist would read again what has just been verified and synced.
	return layer.Declare(dir, l.Parts)
}

func (r *Reader) readExtents(ctx context.Context, name string, declared partEntry, target *fsutil.SparseWriter) ([]layer.Extent, error) {
	var extents []layer.Extent
	prefix, dataLeft := make([]byte, extentPrefixSize), declared.Size-declared.Extents*extentPrefixSize
	for range declared.Extents {
		if err := r.archive.fill(prefix); err != nil {
			return nil, err
		}
		extent := layer.Extent{Offset: int64(binary.LittleEndian.Uint64(prefix)), Length: int64(binary.LittleEndian.Uint64(prefix[8:]))}
		if extent.Offset < target.Offset || extent.Length <= 0 || extent.Length > min(dataLeft, declared.FullSize-extent.Offset) {
			return nil, errdefs.Invalid.Errorf("the pack's %s has a bad extent: %d bytes at %d are out of order or out of range",
				name, extent.Length, extent.Offset)
		}
		target.Offset = extent.Offset
		if err := r.archive.copy(ctx, target, extent.Length); err != nil {
			return nil, err
		}
		extents, dataLeft = append(extents, extent), dataLeft-extent.Length
	}
	if dataLeft > 0 {
		return nil, errdefs.Invalid.Errorf("the pack's %s has %d bytes that are in no extent", name, dataLeft)
	}
	return extents, nil
}
