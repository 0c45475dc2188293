package rest

import (
	"context"
	"encoding/json"
	"io"
	"net/http"
	"path"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
)

const fileType, archiveType = "application/octet-stream", "application/x-tar"

// FileInput is exported because huma skips an embedded type that is not.
type FileInput struct {
	ID      string `path:"id"`
	Path    string `query:"path" required:"true" doc:"A relative one starts where commands do"`
	User    string `query:"user" doc:"Whose rights and ownership apply. Default: as for commands"`
	Service string `query:"service" doc:"The Compose service whose container has the file"`
}

func (in FileInput) path() guest.Path {
	return guest.Path{Name: in.Path, User: in.User, Service: in.Service}
}

// FollowInput is exported for the same reason as FileInput.
type FollowInput struct {
	Follow bool `query:"follow" doc:"Describe what a symbolic link leads to"`
}

// ModeInput is exported for the same reason as FileInput.
type ModeInput struct {
	Mode string `query:"mode" doc:"In octal. Default: the old file's, or 0644"`
}

func (in ModeInput) mode() (uint32, error) {
	if in.Mode == "" {
		return guest.KeepMode, nil
	}
	bits, err := strconv.ParseUint(strings.TrimPrefix(in.Mode, "0o"), 8, 12)
	if err != nil {
		return 0, errdefs.Invalid.Errorf("mode: %.60q is not an octal mode such as 0755", in.Mode)
	}
	return uint32(bits), nil
}

type watchInput struct {
	FileInput
	Recursive bool `query:"recursive" doc:"Also watch the directories below, present and future"`
}

func addFileRoutes(m *mux, service *commands.Service) {
	const files, archive = sandboxPath + "/files", sandboxPath + "/archive"
	type (
		statInput struct {
			FileInput
			FollowInput
		}
		writeInput struct {
			FileInput
			ModeInput
			rawRequest
		}
		extractInput struct {
			FileInput
			rawRequest
		}
	)
	registerDownload(m, route{"read-file", http.MethodGet, files, "Read a file", 0}, fileType, nil,
		func(ctx context.Context, in *FileInput, reply *server.LateReply) error {
			return service.Files(ctx, in.ID, in.path(), func(c *guest.Client, file guest.Path) error { return c.ReadFile(ctx, file, reply) })
		})
	registerUpload(m, route{"write-file", http.MethodPut, files, "Write a file, and make its parents", 0}, fileType,
		func(ctx context.Context, in *writeInput) (*none, error) {
			mode, err := in.mode()
			if err != nil {
				return nil, err
			}
			return nil, service.Files(ctx, in.ID, in.path(), func(c *guest.Client, file guest.Path) error { return c.WriteFile(ctx, file, mode, in.content()) })
		})
	register(m, route{"remove-file", http.MethodDelete, files, "Remove a file, or a directory with all in it", 0},
		func(ctx context.Context, in *FileInput) (*none, error) {
			return nil, service.Files(ctx, in.ID, in.path(), func(c *guest.Client, file guest.Path) error { return c.Remove(ctx, file) })
		})
	registerDownload(m, route{"list-files", http.MethodGet, files + "/list", "List a directory", 0}, jsonType, []api.FileEntry{},
		func(ctx context.Context, in *FileInput, reply *server.LateReply) error {
			return writeListing(reply, func(each func(*wire.FileEntry) error) error {
				return service.Files(ctx, in.ID, in.path(), func(c *guest.Client, dir guest.Path) error { return c.ListDir(ctx, dir, each) })
			})
		})
	registerJSON(m, route{"stat-file", http.MethodGet, files + "/stat", "Describe a file", 0},
		func(ctx context.Context, in *statInput) (api.FileEntry, error) {
			var entry *wire.FileEntry
			err := service.Files(ctx, in.ID, in.path(), func(c *guest.Client, file guest.Path) (err error) {
				entry, err = c.Stat(ctx, file, in.Follow)
				return err
			})
			return encodeFileEntry(entry), err
		})
	register(m, route{"move-file", http.MethodPost, files + "/move", "Move a file or directory", 0},
		func(ctx context.Context, in *sandboxCall[api.MoveRequest]) (*none, error) {
			return nil, service.Files(ctx, in.ID, guest.Path{Name: in.Body.From, User: in.Body.User, Service: in.Body.Service}, func(c *guest.Client, from guest.Path) error { return c.Move(ctx, from, in.Body.To) })
		})
	register(m, route{"make-folder", http.MethodPost, files + "/mkdir", "Make a directory and its parents", 0},
		func(ctx context.Context, in *sandboxCall[api.MkdirRequest]) (*none, error) {
			return nil, service.Files(ctx, in.ID, guest.Path{Name: in.Body.Path, User: in.Body.User, Service: in.Body.Service}, func(c *guest.Client, dir guest.Path) error { return c.Mkdir(ctx, dir) })
		})
	registerDownload(m, route{"watch-files", http.MethodGet, files + "/watch", "Follow changes, one JSON object a line", 0}, linesType, api.FileEvent{},
		func(ctx context.Context, in *watchInput, reply *server.LateReply) error {
			err := service.Files(ctx, in.ID, in.path(), func(c *guest.Client, watched guest.Path) error {
				return c.Watch(ctx, watched, in.Recursive, func(event *wire.FileEvent) error {
					change, known := fileChanges[event.GetChange()]
					if !known {
						return nil
					}
					return reply.Send(api.FileEvent{Type: change, Path: string(event.GetPath()), PathBase64: unlessUTF8(event.GetPath())})
				})
			})
			if err == nil || !reply.Begun {
				return err
			}
			return reply.Send(api.FileEvent{Type: "error", Error: err.Error(), Code: errdefs.ClassOf(err)})
		})
	registerDownload(m, route{"read-archive", http.MethodGet, archive, "A directory's contents as a tar", 0}, archiveType, nil,
		func(ctx context.Context, in *FileInput, reply *server.LateReply) error {
			return service.Files(ctx, in.ID, in.path(), func(c *guest.Client, dir guest.Path) error { return c.Archive(ctx, dir, reply) })
		})
	registerUpload(m, route{"write-archive", http.MethodPut, archive, "Unpack a tar in a directory", 0}, archiveType,
		func(ctx context.Context, in *extractInput) (*none, error) {
			return nil, service.Files(ctx, in.ID, in.path(), func(c *guest.Client, dir guest.Path) error {
				return c.Extract(ctx, dir, in.content(), guest.ExtractOptions{})
			})
		})
}

var fileChanges = map[wire.FileChange]string{
	wire.FileChange_FILE_CHANGE_READY:    "ready",
	wire.FileChange_FILE_CHANGE_CREATED:  "created",
	wire.FileChange_FILE_CHANGE_MODIFIED: "modified",
	wire.FileChange_FILE_CHANGE_REMOVED:  "removed",
	wire.FileChange_FILE_CHANGE_OVERFLOW: "overflow",
}

// writeListing writes its array as the entries come, since a directory may have millions.
func writeListing(reply io.Writer, list func(each func(*wire.FileEntry) error) error) error {
	before, last := "[", "[]\n"
	err := list(func(entry *wire.FileEntry) error {
		if _, err := io.WriteString(reply, before); err != nil {
			return err
		}
		before, last = ",", "]\n"
		return json.NewEncoder(reply).Encode(encodeFileEntry(entry))
	})
	if err == nil {
		_, err = io.WriteString(reply, last)
	}
	return err
}

func encodeFileEntry(entry *wire.FileEntry) api.FileEntry {
	kind := api.TypeOther
	switch entry.GetMode() & syscall.S_IFMT {
	case syscall.S_IFREG:
		kind = api.TypeFile
	case syscall.S_IFDIR:
		kind = api.TypeDir
	case syscall.S_IFLNK:
		kind = api.TypeSymlink
	}
	name := string(entry.GetPath())
	return api.FileEntry{
		Name: path.Base(name), Path: name, PathBase64: unlessUTF8(entry.GetPath()), Type: kind,
		Size: entry.GetSize(), Mode: entry.GetMode() & 0o7777, Owner: entry.GetOwner(), Group: entry.GetGroup(),
		ModifiedUnix: float64(entry.GetModifiedUnixMicros()) / 1e6, Target: string(entry.GetTarget()),
	}
}

// unlessUTF8 returns the names that JSON text cannot carry.
func unlessUTF8(name []byte) []byte {
	if utf8.Valid(name) {
		return nil
	}
	return name
}
