package build

import (
	"archive/tar"
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"context"
	"errors"
	"io"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/mikelolasagasti/xz"
	mode "github.com/tonistiigi/dchapes-mode"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
)

// copier does one COPY or ADD, by Docker's rules.
type copier struct {
	plan.Copy
	guest *guest.Client
	log   *Log
	owner account
	chmod mode.Set
	// toDir means that To is known to be a directory.
	toDir bool
}

func (p *plannedBuild) copy(ctx context.Context, g *guest.Client, given plan.Copy) (err error) {
	c := &copier{Copy: given, guest: g, log: p.job.log}
	if c.owner, err = findOwner(ctx, g, c.Owner); err != nil {
		return err
	}
	if c.Mode != "" {
		if c.chmod, err = mode.ParseWithUmask(c.Mode, 0); err != nil {
			return errdefs.Invalid.Errorf("the mode %.60q: %w", c.Mode, err)
		}
	}
	if c.Home != "" {
		home, err := g.Stat(ctx, guest.Path{Name: "~", User: c.Home}, false)
		if c.To = string(home.GetPath()) + c.To; err != nil {
			return err
		}
	}
	for _, source := range c.Sources {
		files, err := p.filesOf(ctx, g, source)
		for _, file := range files {
			if err == nil {
				err = c.copy(ctx, source, file)
			}
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (c *copier) copy(ctx context.Context, source plan.Source, file filetree.File) error {
	isArchive, name := source.Unpack && isTar(file), path.Clean(c.To)
	if !c.toDir {
		isDir, err := isDirectory(ctx, c.guest, name)
		if err != nil {
			return err
		}
		c.toDir = isDir || isArchive || file.IsDir() || strings.HasSuffix(c.To, "/")
		parent := name
		if !c.toDir {
			parent = path.Dir(name)
		}
		if err := makeDirs(ctx, c.guest, parent, c.owner); err != nil {
			return err
		}
	}
	if c.toDir && !isArchive && !file.IsDir() {
		name = path.Join(name, path.Base(file.Path))
	}
	name = path.Join(".", name)
	return extract(ctx, c.guest, "/", guest.ExtractOptions{Copy: true}, func(w io.Writer) error {
		if w = c.log.counting(w); isArchive {
			return c.unpack(w, file, name)
		}
		archive := tar.NewWriter(w)
		return cmp.Or(file.WriteTo(archive, name, func(header *tar.Header) { c.edit(header, source.Stage != nil) }), archive.Close())
	})
}

func (c *copier) edit(header *tar.Header, keepsOwner bool) {
	if c.Owner != "" || !keepsOwner {
		header.Uid, header.Gid = c.owner.uid, c.owner.gid
	}
	if c.Mode != "" && header.Typeflag != tar.TypeSymlink {
		header.Mode = tarMode(c.chmod.Apply(header.FileInfo().Mode()))
	}
	// Make and Python would take a file that has no time for unchanged.
	if header.ModTime.Unix() <= 0 && !keepsOwner {
		header.ModTime = time.Now()
	}
}

func tarMode(mode fs.FileMode) int64 {
	bits := int64(mode.Perm())
	for flag, bit := range map[fs.FileMode]int64{fs.ModeSetuid: 0o4000, fs.ModeSetgid: 0o2000, fs.ModeSticky: 0o1000} {
		if mode&flag != 0 {
			bits |= bit
		}
	}
	return bits
}

// unpack keeps the archive's own modes, and its owners unless one is given.
func (c *copier) unpack(w io.Writer, file filetree.File, dir string) error {
	return readArchive(file, func(archive io.Reader) error {
		return oci.Rewrite(w, archive, func(header *tar.Header) error {
			if header.Name = path.Join(dir, header.Name); header.Typeflag == tar.TypeLink {
				header.Linkname = path.Join(dir, header.Linkname)
			}
			if c.Owner != "" {
				header.Uid, header.Gid = c.owner.uid, c.owner.gid
			}
			return nil
		})
	})
}

// isTar goes by the content, as Docker does.
func isTar(file filetree.File) bool {
	return !file.IsDir() && readArchive(file, func(archive io.Reader) error {
		_, err := tar.NewReader(archive).Next()
		return err
	}) == nil
}

// readArchive undoes the four kinds of compression that ADD knows.
func readArchive(file filetree.File, read func(io.Reader) error) error {
	content, err := file.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	var plain io.Reader
	buffered := bufio.NewReader(content)
	switch magic, _ := buffered.Peek(6); {
	case bytes.HasPrefix(magic, []byte("BZh")):
		plain = bzip2.NewReader(buffered)
	case bytes.Equal(magic, []byte("\xfd7zXZ\x00")):
		plain, err = xz.NewReader(buffered, 0)
	default:
		plain, err = oci.Decompress(buffered)
	}
	if err == nil {
		err = read(plain)
	}
	if err != nil && !errors.As(err, new(errdefs.Class)) {
		return errdefs.Invalid.Errorf("the archive %.200s is damaged: %w", file.Path, err)
	}
	return err
}
