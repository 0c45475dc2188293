// Package tarutil reads and writes tar streams. Which names and kinds of entries are safe
// depends on where they go, so that is left to the callers. It runs on every system.
package tarutil

import (
	"archive/tar"
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"
)

// The failures that callers tell apart.
var (
	ErrMalformed = errors.New("the archive is damaged or cut short, or is not an uncompressed tar")
	ErrShrank    = errors.New("shrank while it was being read")
	// The archive is still whole after these two: it has the file at its earlier size, or nothing of it.
	ErrGrew    = errors.New("grew while it was being read")
	ErrSpecial = errors.New("it is not a file, a directory or a symbolic link")
)

// Each visits the entries in order, up to the first failure.
func Each(archive io.Reader, visit func(header *tar.Header, content io.Reader) error) error {
	for entries := tar.NewReader(archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := visit(header, entries); err != nil {
			return err
		}
	}
}

// Unpack is Each for a stream from a sender, who may know only at its very end whether all
// was well. It calls begin once, as soon as the stream has proved to be a tar.
func Unpack(archive io.Reader, begin func() error, add func(header *tar.Header, content io.Reader) error) error {
	input, begin := bufio.NewReaderSize(archive, 64<<10), sync.OnceValue(begin)
	err := Each(input, func(header *tar.Header, content io.Reader) error {
		if err := begin(); err != nil {
			return err
		}
		return add(header, content)
	})
	if errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, tar.ErrHeader) || errors.Is(err, tar.ErrFieldTooLong) {
		return ErrMalformed
	} else if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, input)
	return cmp.Or(err, begin())
}

// Write adds an entry with header.Size bytes of content.
func Write(archive *tar.Writer, header *tar.Header, content io.Reader) error {
	header.ModTime = header.ModTime.Truncate(time.Second) // the writer would round it into the future
	err := archive.WriteHeader(header)
	if err == nil && header.Size > 0 {
		_, err = io.CopyN(archive, content, header.Size)
	}
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("%.300q %w", header.Name, ErrShrank)
	}
	return err
}

// Add writes the entry of a file in root, with a link as a link. The header brings its name, mode and time.
func Add(archive *tar.Writer, header *tar.Header, root *os.Root, name string, info fs.FileInfo) error {
	switch info.Mode().Type() {
	case fs.ModeDir:
		header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		return Write(archive, header, nil)
	case fs.ModeSymlink:
		target, err := root.Readlink(name)
		header.Typeflag, header.Linkname = tar.TypeSymlink, filepath.ToSlash(target)
		return errors.Join(err, Write(archive, header, nil))
	case 0:
		header.Typeflag, header.Size = tar.TypeReg, info.Size()
	default:
		return ErrSpecial
	}
	file, err := root.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := Write(archive, header, file); err != nil {
		return err
	}
	if more, _ := file.Read(make([]byte, 1)); more > 0 {
		return fmt.Errorf("%.300q %w", header.Name, ErrGrew)
	}
	return nil
}
