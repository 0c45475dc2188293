package e2b

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"path"
	"slices"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	filesystemService = "/filesystem.Filesystem/"
	// metadataPrefix begins the extended attributes that hold a file's metadata.
	metadataPrefix = "user.e2b."
	// A listing is answered whole, so this bounds the daemon's memory.
	maxListingBytes, bytesOfEntry = 32 << 20, 256
	dirType                       = "FILE_TYPE_DIRECTORY"
)

type entry struct {
	Name          string            `json:"name"`
	Type          string            `json:"type"`
	Path          string            `json:"path"`
	Size          int64             `json:"size,string"`
	Mode          uint32            `json:"mode"`
	Permissions   string            `json:"permissions"`
	Owner         string            `json:"owner"`
	Group         string            `json:"group"`
	ModifiedTime  time.Time         `json:"modifiedTime"`
	SymlinkTarget string            `json:"symlinkTarget,omitempty"`
	Metadata      map[string]string `json:"metadata,omitempty"`
}

type entryReply struct {
	Entry entry `json:"entry"`
}

type pathRequest struct {
	Path  string `json:"path"`
	Depth uint32 `json:"depth"`
}

type moveRequest struct {
	Source      string `json:"source"`
	Destination string `json:"destination"`
}

func entryOf(file *wire.FileEntry) entry {
	mode, kind := fs.FileMode(file.GetMode()).Perm(), "FILE_TYPE_FILE"
	switch file.GetMode() & syscall.S_IFMT {
	case syscall.S_IFDIR:
		mode, kind = mode|fs.ModeDir, dirType
	case syscall.S_IFLNK:
		mode, kind = mode|fs.ModeSymlink, "FILE_TYPE_SYMLINK"
	}
	name := string(file.GetPath())
	return entry{
		path.Base(name), kind, name, file.GetSize(), uint32(mode.Perm()), mode.String(), file.GetOwner(), file.GetGroup(),
		time.UnixMicro(min(max(file.GetModifiedUnixMicros(), 0), never.UnixMicro())).UTC(), string(file.GetTarget()), file.GetAttributes(),
	}
}

// onFile treats an empty path as the directory where commands start.
func (g *guestServer) onFile(ctx context.Context, c call, name string, operation func(*guest.Client, guest.Path) error) error {
	return g.Engine.Commands.Files(ctx, c.ID, guest.Path{Name: cmp.Or(name, "."), User: c.user, Detail: metadataPrefix}, operation)
}

func (g *guestServer) stat(ctx context.Context, c call, name string) (described entry, err error) {
	err = g.onFile(ctx, c, name, func(client *guest.Client, target guest.Path) error {
		file, err := client.Stat(ctx, target, false)
		described = entryOf(file)
		return err
	})
	return described, err
}

func (g *guestServer) statDir(ctx context.Context, c call, name string) (entry, error) {
	dir, err := g.stat(ctx, c, name)
	if err == nil && dir.Type != dirType {
		err = errdefs.Invalid.Errorf("%.300s is not a directory", dir.Path)
	}
	return dir, err
}

func (g *guestServer) filesystemRoutes() {
	// describing has a change answer with the entry that it leaves.
	describing := func(ctx context.Context, c call, name string, err error) (reply entryReply, _ error) {
		if err == nil {
			reply.Entry, err = g.stat(ctx, c, name)
		}
		return reply, err
	}
	unary(g, filesystemService+"Stat", func(ctx context.Context, c call, in pathRequest) (entryReply, error) {
		return describing(ctx, c, in.Path, nil)
	})
	unary(g, filesystemService+"MakeDir", func(ctx context.Context, c call, in pathRequest) (entryReply, error) {
		dir, err := g.statDir(ctx, c, in.Path)
		if err == nil {
			err = connect.NewError(connect.CodeAlreadyExists, errors.New(dir.Path+" exists already"))
		} else if errors.Is(err, errdefs.NotFound) {
			err = g.onFile(ctx, c, in.Path, func(client *guest.Client, target guest.Path) error { return client.Mkdir(ctx, target) })
		}
		return describing(ctx, c, in.Path, err)
	})
	unary(g, filesystemService+"Move", func(ctx context.Context, c call, in moveRequest) (entryReply, error) {
		return describing(ctx, c, in.Destination, g.onFile(ctx, c, in.Source, func(client *guest.Client, from guest.Path) error {
			return client.Move(ctx, from, in.Destination)
		}))
	})
	unary(g, filesystemService+"Remove", func(ctx context.Context, c call, in pathRequest) (none, error) {
		return none{}, g.onFile(ctx, c, in.Path, func(client *guest.Client, target guest.Path) error {
			if err := client.Remove(ctx, target); !errors.Is(err, errdefs.NotFound) {
				return err
			}
			return nil
		})
	})
	unary(g, filesystemService+"ListDir", func(ctx context.Context, c call, in pathRequest) (map[string][]entry, error) {
		l := listing{entries: []entry{}, budget: maxListingBytes}
		err := g.onFile(ctx, c, in.Path, func(client *guest.Client, dir guest.Path) error { return l.add(ctx, client, dir, in.Depth, true) })
		return map[string][]entry{"entries": l.entries}, err
	})
}

type listing struct {
	entries []entry
	budget  int
}

// add lists by name, depth first, and follows no link below the top.
func (l *listing) add(ctx context.Context, client *guest.Client, dir guest.Path, depth uint32, isTop bool) error {
	var children []entry
	err := client.ListDir(ctx, dir, func(file *wire.FileEntry) error {
		if l.budget -= bytesOfEntry + proto.Size(file); l.budget < 0 {
			return errdefs.TooLarge.Errorf("the listing is over the limit of %d MiB: ask for less depth", maxListingBytes>>20)
		}
		children = append(children, entryOf(file))
		return nil
	})
	if !isTop && errors.Is(err, errdefs.NotFound) { // it has just gone
		return nil
	}
	slices.SortFunc(children, func(a, b entry) int { return cmp.Compare(a.Name, b.Name) })
	for i := 0; i < len(children) && err == nil; i++ {
		if l.entries = append(l.entries, children[i]); depth > 1 && children[i].Type == dirType && children[i].SymlinkTarget == "" {
			dir.Name = children[i].Path
			err = l.add(ctx, client, dir, depth-1, false)
		}
	}
	return err
}
