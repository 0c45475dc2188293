package template

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"

	"github.com/moby/patternmatcher"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// Directory is where a template's files are. Nothing outside it is read.
type Directory struct {
	root   *os.Root
	ignore *patternmatcher.PatternMatcher
}

// OpenDir reads the directory's ignore file, and adds the patterns to it. Close the directory.
func OpenDir(dir string, patterns []string) (*Directory, error) {
	return OpenDirWith(dir, patterns, filepath.Join(dir, ".forkdignore"), filepath.Join(dir, ".dockerignore"))
}

// OpenDirWith is OpenDir with the first of some ignore files that exists.
func OpenDirWith(dir string, patterns []string, ignoreFiles ...string) (*Directory, error) {
	var text []byte
	for _, name := range ignoreFiles {
		var err error
		if text, err = document.ReadText(name); err == nil {
			break
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, errdefs.Invalid.Errorf("%w", document.Locate(name, err))
		}
	}
	ignore, err := filetree.ParseIgnore(append(text, "\n"+strings.Join(patterns, "\n")...))
	if err != nil {
		return nil, err
	}
	root, err := os.OpenRoot(dir)
	return &Directory{root, ignore}, err
}

// Tree lists all that is not ignored.
func (f *Directory) Tree() (*filetree.Tree, error) { return filetree.FromDir(f.root, f.ignore) }

// Close closes the directory.
func (f *Directory) Close() error { return f.root.Close() }

// Archive is a copy that is ready to be sent.
type Archive struct {
	// To is the guest's directory in which to unpack it.
	To string

	directory *Directory
	from      string
	// name is set for a single file.
	name string
}

// Find returns a copy's archive. As in a Dockerfile, a file takes the name To unless that ends in a slash.
func (f *Directory) Find(c Copy) (Archive, error) {
	info, err := f.root.Stat(filepath.FromSlash(c.From))
	if err != nil {
		return Archive{}, document.ErrorAt(c.Line, "cannot copy %.200q: %w", c.From, errors.Unwrap(err))
	}
	if ignored, _ := f.ignore.MatchesOrParentMatches(c.From); ignored && c.From != "." && (!info.IsDir() || !f.ignore.Exclusions()) {
		return Archive{}, document.ErrorAt(c.Line, "cannot copy %.200q: it is among the files to ignore", c.From)
	}
	archive := Archive{To: c.To, directory: f, from: c.From}
	switch last := path.Base(c.To); {
	case info.IsDir():
	case !info.Mode().IsRegular():
		return Archive{}, document.ErrorAt(c.Line, "cannot copy %.200q: it is neither a file nor a directory", c.From)
	case strings.HasSuffix(c.To, "/") || last == "." || last == "..":
		archive.name = path.Base(c.From)
	default:
		archive.To, archive.name = path.Dir(c.To), last
	}
	return archive, nil
}

// Write writes a tar with no times or owners, so that the same files always give the same bytes.
func (a Archive) Write(w io.Writer) error {
	out, files := tar.NewWriter(w), a.directory.root.FS()
	err := fs.WalkDir(files, a.from, func(name string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if name == a.from {
			if entry.IsDir() {
				return nil
			}
			return a.directory.writeEntry(out, name, a.name, entry)
		}
		ignored, err := a.directory.ignore.MatchesOrParentMatches(name)
		switch {
		case err != nil:
			return err
		case !ignored:
			return a.directory.writeEntry(out, name, strings.TrimPrefix(name, a.from+"/"), entry)
		case entry.IsDir() && !a.directory.ignore.Exclusions():
			return fs.SkipDir
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("copying %s: %w", a.from, err)
	}
	return out.Close()
}

func (f *Directory) writeEntry(out *tar.Writer, name, as string, entry fs.DirEntry) error {
	info, err := entry.Info()
	if err != nil {
		return err
	}
	// What a umask adds is dropped, and Windows cannot say which files are programs.
	header := &tar.Header{Name: as, Mode: int64(info.Mode().Perm() & 0o755)}
	if runtime.GOOS == "windows" {
		header.Mode = 0o755
	}
	if err := tarutil.Add(out, header, f.root, name, info); !errors.Is(err, tarutil.ErrSpecial) {
		return err
	}
	return nil // a socket or a pipe means nothing on another machine
}

// WriteTree writes a tar of all that is in a directory.
func WriteTree(w io.Writer, dir string) error {
	root, err := os.OpenRoot(dir)
	if err != nil {
		return err
	}
	defer root.Close()
	return Archive{directory: &Directory{root: root, ignore: &patternmatcher.PatternMatcher{}}, from: "."}.Write(w)
}
