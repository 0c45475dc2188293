package filetree

import (
	"archive/tar"
	"fmt"
	"io"
	"path"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

// FromTar indexes a tar, which must stay open.
func FromTar(archive *io.SectionReader) (*Tree, error) {
	t := New()
	return t, tarutil.Each(archive, func(header *tar.Header, _ io.Reader) error {
		name, n := header.Name, &node{header: *header}
		n.header.Name, n.header.Uname, n.header.Gname, n.header.Format = "", "", "", tar.FormatUnknown
		switch header.Typeflag {
		case tar.TypeDir:
			n.children = map[string]*node{}
		case tar.TypeLink:
			target, ok := t.FindLink(header.Linkname)
			if n = target.node; !ok || n.isDir() {
				return errdefs.Invalid.Errorf("%.200q is a hard link to %.200q, which is no file of the archive", name, header.Linkname)
			}
		case tar.TypeReg, tar.TypeGNUSparse:
			if header.Typeflag == tar.TypeGNUSparse || header.PAXRecords["GNU.sparse.major"]+header.PAXRecords["GNU.sparse.map"] != "" {
				return errdefs.Invalid.Errorf("%.200q is stored as a sparse file: make the tar without --sparse", name)
			}
			offset, _ := archive.Seek(0, io.SeekCurrent)
			n.open = func() (io.ReadCloser, error) {
				return io.NopCloser(io.NewSectionReader(archive, offset, n.header.Size)), nil
			}
		case tar.TypeXGlobalHeader:
			return nil
		}
		return t.put(name, n)
	})
}

// WriteTo adds a file to an archive under a name, or a directory's contents below that name. edit may change each header.
func (f File) WriteTo(archive *tar.Writer, name string, edit func(*tar.Header)) error {
	written := map[*node]string{}
	write := func(name string, n *node) error {
		header := n.header
		header.Name = name
		edit(&header)
		if first, isLink := written[n]; isLink {
			header.Typeflag, header.Linkname, header.Size = tar.TypeLink, first, 0
		}
		if header.Typeflag != tar.TypeReg {
			return tarutil.Write(archive, &header, nil)
		}
		written[n] = name
		content, err := n.open()
		if err != nil {
			return err
		}
		defer content.Close()
		if err := tarutil.Write(archive, &header, content); err != nil {
			return err
		}
		if more, _ := content.Read(make([]byte, 1)); more > 0 {
			return fmt.Errorf("%.300q %w", name, tarutil.ErrGrew)
		}
		return nil
	}
	if !f.IsDir() {
		return write(name, f.node)
	}
	return f.node.walk("", func(inner string, n *node) error { return write(path.Join(name, inner), n) })
}

// Write writes the whole tree as a tar.
func (t *Tree) Write(w io.Writer) error {
	archive := tar.NewWriter(w)
	if err := (File{"/", t.root}).WriteTo(archive, ".", func(*tar.Header) {}); err != nil {
		return err
	}
	return archive.Close()
}
