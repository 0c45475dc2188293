package cli

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/localfiles"
	"github.com/forkd/forkd/core/errdefs"
)

// place is one side of a copy.
type place interface {
	open(ctx context.Context) (cargo, error)
	store(ctx context.Context, load cargo, content io.Reader) error
}

// cargo is a file, or a directory as a tar.
type cargo struct {
	content io.ReadCloser
	// name comes from the command line, never from a guest. It is empty for a directory's contents and for standard input.
	name      string
	directory bool
	// mode and size are 0 if they are not known.
	mode fs.FileMode
	size int64
}

func ownName(base string) string {
	if base == "." || base == ".." || base == "/" || base == string(filepath.Separator) {
		return ""
	}
	return base
}

type guestPlace struct {
	files client.Files
	path  string
}

func newGuestPlace(files client.Files, path string) guestPlace {
	if path == "~" {
		path = "~/."
	}
	return guestPlace{files, cmp.Or(path, ".")}
}

func (p guestPlace) open(ctx context.Context) (cargo, error) {
	entry, err := p.files.Stat(ctx, p.path)
	if err != nil {
		return cargo{}, err
	}
	load := cargo{name: ownName(path.Base(p.path)), directory: entry.Type == api.TypeDir}
	if load.directory {
		load.content, err = p.files.Archive(ctx, p.path)
	} else {
		load.mode, load.size = fs.FileMode(entry.Mode).Perm(), entry.Size
		load.content, err = p.files.Open(ctx, p.path)
	}
	return load, err
}

func (p guestPlace) store(ctx context.Context, load cargo, content io.Reader) error {
	entry, err := p.files.Stat(ctx, p.path)
	if err != nil && !errors.Is(err, errdefs.NotFound) {
		return err
	}
	target := p.path
	if entry.Type == api.TypeDir || strings.HasSuffix(target, "/") {
		target += "/" + load.name
		load.directory = load.directory || load.name == ""
	}
	if load.directory {
		return p.files.Extract(ctx, target, content)
	}
	return p.files.Write(ctx, target, load.mode, content)
}

type localPlace string

func (p localPlace) open(ctx context.Context) (cargo, error) {
	info, err := os.Stat(string(p))
	if err != nil {
		return cargo{}, err
	}
	load := cargo{name: ownName(filepath.Base(string(p))), directory: info.IsDir()}
	if load.directory {
		load.content = piped(func(w io.Writer) error { return localfiles.Pack(string(p), w, noteSkipped) })
		return load, nil
	}
	file, err := os.Open(string(p))
	if load.content = file; info.Mode().IsRegular() {
		load.mode, load.size = localfiles.Mode(info), info.Size()
	} else {
		load.content = io.NopCloser(interruptible(ctx, file)) // such as the pipe of <(command)
	}
	return load, err
}

func (p localPlace) store(_ context.Context, load cargo, content io.Reader) error {
	target := string(p)
	info, err := os.Stat(target)
	into := (err == nil && info.IsDir()) || os.IsPathSeparator(target[len(target)-1])
	mode := cmp.Or(load.mode, 0o600)
	switch {
	case into && load.directory:
		return localfiles.StoreDir(target, load.name, content, noteSkipped)
	case into:
		return localfiles.StoreFile(target, load.name, mode, content)
	case load.directory && err == nil:
		return fmt.Errorf("%s exists, and is not a directory", target)
	case load.directory:
		return localfiles.StoreDir(target, "", content, noteSkipped)
	case err == nil && !info.Mode().IsRegular(): // such as /dev/null, which must not be replaced
		file, err := os.OpenFile(target, os.O_WRONLY, 0)
		if err != nil {
			return err
		}
		_, err = io.Copy(file, content)
		return cmp.Or(err, file.Close())
	}
	if resolved, err := filepath.EvalSymlinks(target); err == nil {
		target = resolved
	}
	return localfiles.StoreFile(filepath.Dir(target), filepath.Base(target), mode, content)
}

type standardStreams struct{}

func (standardStreams) open(ctx context.Context) (cargo, error) {
	return cargo{content: io.NopCloser(interruptible(ctx, os.Stdin))}, nil
}

func (standardStreams) store(_ context.Context, load cargo, content io.Reader) error {
	if load.directory && isTerminal(os.Stdout) {
		return usageError("a directory comes as a tar, which is not written to a terminal: redirect it, or name a directory")
	}
	_, err := io.Copy(os.Stdout, content)
	return err
}
