package tree

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/ignore"
)

// maxGitFile bounds what is read of an index or a list of patterns.
const maxGitFile = 64 << 20

// repository is what git would know in one directory. The image need not have git.
type repository struct {
	rules ignore.Rules
	// tracked returns the absolute names in the index, and their directories.
	tracked func() map[string]bool
	// ignored is set below a directory that is opened only for its tracked files.
	ignored bool
}

// repositoryAbove has the rules of the repository that a directory lies in, if there is one.
func repositoryAbove(directory string) repository {
	var above []string
	for directory != "/" {
		directory = path.Dir(directory)
		above = append(above, directory)
		if unix.Access(path.Join(directory, ".git"), unix.F_OK) != nil {
			continue
		}
		var repo repository
		for i := range above {
			repo = repo.enter(above[len(above)-1-i], i == 0, true)
		}
		return repo
	}
	return repository{}
}

func (r repository) enter(directory string, hasGit, hasRules bool) repository {
	if hasGit {
		own, common := gitDirs(directory)
		r = repository{
			rules: ignore.Rules{}.With(directory, ignore.Lines(read(common+"/info/exclude"))),
			tracked: sync.OnceValue(func() map[string]bool {
				return trackedIn(directory, read(own+"/index"), hashSize(read(common+"/config")))
			}),
		}
	}
	if hasRules {
		r.rules = r.rules.With(directory, ignore.Lines(read(path.Join(directory, ".gitignore"))))
	}
	return r
}

// judge says whether to skip a name, and what holds below it. Git ignores no file that it tracks.
func (r repository) judge(name string, isDir bool) (below repository, skip bool) {
	r.ignored = r.ignored || r.rules.Match(name, isDir)
	return r, r.ignored && (r.tracked == nil || !r.tracked()[name])
}

// read gives nothing for a file that git could not use either.
func read(name string) []byte {
	if info, err := os.Stat(name); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	file, err := os.Open(name)
	if err != nil {
		return nil
	}
	defer file.Close()
	text, _ := io.ReadAll(io.LimitReader(file, maxGitFile))
	return text
}

// gitDirs follows the files with which a worktree or a submodule points at its data.
func gitDirs(top string) (own, common string) {
	follow := func(from string, text []byte, otherwise string) string {
		switch target := strings.TrimSpace(strings.TrimPrefix(string(text), "gitdir:")); {
		case target == "":
			return otherwise
		case path.IsAbs(target):
			return target
		default:
			return path.Join(from, target)
		}
	}
	own = path.Join(top, ".git")
	own = follow(top, read(own), own)
	return own, follow(own, read(own+"/commondir"), own)
}

func hashSize(config []byte) int {
	if bytes.Contains(bytes.Join(bytes.Fields(bytes.ToLower(config)), nil), []byte("objectformat=sha256")) {
		return 32
	}
	return 20
}

// trackedIn reads the names in an index of version 2, 3 or 4, as far as it is whole.
func trackedIn(top string, index []byte, hashSize int) map[string]bool {
	const headerSize, statSize, hasMoreFlags = 12, 40, 0x40
	tracked := map[string]bool{}
	if len(index) < headerSize || string(index[:4]) != "DIRC" {
		return tracked
	}
	compressed, count, rest := index[7] == 4, binary.BigEndian.Uint32(index[8:]), index[headerSize:]
	for name := ""; count > 0 && len(rest) > statSize+hashSize+4; count-- {
		at, dropped := statSize+hashSize+2, len(name)
		if rest[at-2]&hasMoreFlags != 0 {
			at += 2
		}
		if compressed { // the name begins as the last one does
			for dropped = int(rest[at] & 0x7f); rest[at]&0x80 != 0 && at+1 < len(rest) && dropped < unix.PathMax; at++ {
				dropped = (dropped+1)<<7 | int(rest[at+1]&0x7f)
			}
			at++
		}
		end, _, whole := bytes.Cut(rest[at:], []byte{0})
		if !whole || dropped > len(name) || len(name)-dropped+len(end) > unix.PathMax {
			break
		}
		if name, at = name[:len(name)-dropped]+string(end), at+len(end)+1; !compressed {
			at = (at + 7) &^ 7
		}
		for full := path.Join(top, name); !tracked[full]; full = path.Dir(full) {
			tracked[full] = true
		}
		rest = rest[min(at, len(rest)):]
	}
	return tracked
}
