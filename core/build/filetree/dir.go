package filetree

import (
	"archive/tar"
	"bytes"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"

	"github.com/forkd/forkd/core/errdefs"
)

// ParseIgnore reads the text of an ignore file.
func ParseIgnore(text []byte) (matcher *patternmatcher.PatternMatcher, err error) {
	patterns, err := ignorefile.ReadAll(bytes.NewReader(text))
	if err == nil {
		matcher, err = patternmatcher.New(patterns)
	}
	if err != nil {
		return nil, errdefs.Invalid.Errorf("the patterns of files to ignore: %w", err)
	}
	return matcher, nil
}

// FromDir lists a local directory, which must stay open, without what ignore matches. Its files belong to root.
func FromDir(root *os.Root, ignore *patternmatcher.PatternMatcher) (*Tree, error) {
	t := New()
	return t, fs.WalkDir(root.FS(), ".", func(name string, entry fs.DirEntry, err error) error {
		if err != nil || name == "." {
			return err
		}
		if ignored, err := ignore.MatchesOrParentMatches(name); err != nil {
			return err
		} else if ignored && entry.IsDir() && !ignore.Exclusions() {
			return fs.SkipDir
		} else if ignored {
			return nil
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		n := &node{header: tar.Header{Mode: modeOf(info), ModTime: info.ModTime()}}
		switch info.Mode().Type() {
		case fs.ModeDir:
			n.header.Typeflag, n.children = tar.TypeDir, map[string]*node{}
		case fs.ModeSymlink:
			target, err := root.Readlink(name)
			if err != nil {
				return err
			}
			n.header.Typeflag, n.header.Linkname = tar.TypeSymlink, filepath.ToSlash(target)
		case 0:
			n.header.Typeflag, n.header.Size = tar.TypeReg, info.Size()
			n.open = func() (io.ReadCloser, error) { return root.Open(name) }
		default:
			return nil // a socket or a pipe means nothing on another machine
		}
		return t.put(name, n)
	})
}

func modeOf(info fs.FileInfo) int64 {
	if runtime.GOOS == "windows" { // which cannot say which files are programs
		return 0o755
	}
	header, _ := tar.FileInfoHeader(info, "") // it fails only for a kind of file that is left out
	if header == nil {
		return 0
	}
	return header.Mode & 0o7777
}
