package rest

import (
	"context"
	"encoding/json"
	"io"
	"path"
	"strconv"
	"strings"
	"syscall"
	"unicode/utf8"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const fileType, archiveType = "application/octet-stream", "application/x-tar"

// fileTree is a sandbox's or a volume's files.
type fileTree interface {
	ReadFile(name string, output io.Writer) error
	WriteFile(name string, mode uint32, content io.Reader) error
	Stat(name string, follow bool) (*wire.FileEntry, error)
	ListDir(name string, each func(*wire.FileEntry) error) error
	Remove(name string) error
	Move(from, to string) error
	Mkdir(name string) error
	Archive(ctx context.Context, dir string, output io.Writer) error
	Extract(dir string, archive io.Reader) error
}

// fileRef names a file. Its owner is a sandbox or a volume.
type fileRef struct{ owner, path, user string }

// fileHandlers serve the routes that sandboxes and volumes both have.
type fileHandlers struct {
	use func(context.Context, fileRef, func(fileTree) error) error
}

// Their parameters differ in name, so the handlers see each input through an interface.
type (
	fileCall interface{ file() fileRef }
	statCall interface {
		fileCall
		follows() bool
	}
	uploadCall interface {
		fileCall
		content() io.Reader
	}
	writeCall interface {
		uploadCall
		mode() (uint32, error)
	}
	bodyCall[Request any] interface {
		parts() (owner string, body Request)
	}
)

// taking gives a handler of an interface the input type In, from which huma reads the parameters.
func taking[In, Call, Out any](handle func(context.Context, Call) (Out, error)) func(context.Context, *In) (Out, error) {
	_ = any(new(In)).(Call) // fails at start-up, not at the first call
	return func(ctx context.Context, in *In) (Out, error) { return handle(ctx, any(in).(Call)) }
}

func (in sandboxCall[Request]) parts() (string, Request) { return in.ID, in.Body }
func (in namedCall[Request]) parts() (string, Request)   { return in.Name, in.Body }

// FollowInput is exported for the same reason as FileInput.
type FollowInput struct {
	Follow bool `query:"follow" doc:"Describe what a symbolic link leads to"`
}

func (in FollowInput) follows() bool { return in.Follow }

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

func (m *mux) documentFileStreams(files, archive string) {
	paths := m.api.OpenAPI().Paths
	for path, mediaType := range map[string]string{files: fileType, archive: archiveType} {
		paths[path].Get.Responses["200"].Content = m.streamOf(mediaType, nil)
		paths[path].Put.RequestBody = &huma.RequestBody{Content: m.streamOf(mediaType, nil)}
	}
	paths[files+"/list"].Get.Responses["200"].Content = m.streamOf(jsonType, []api.FileEntry{})
}

func (h fileHandlers) read(ctx context.Context, in fileCall) (*huma.StreamResponse, error) {
	return download(fileType, func(reply *server.LateReply) error {
		return h.use(ctx, in.file(), func(files fileTree) error { return files.ReadFile(in.file().path, reply) })
	}), nil
}

func (h fileHandlers) archive(ctx context.Context, in fileCall) (*huma.StreamResponse, error) {
	return download(archiveType, func(reply *server.LateReply) error {
		return h.use(ctx, in.file(), func(files fileTree) error { return files.Archive(ctx, in.file().path, reply) })
	}), nil
}

func (h fileHandlers) write(ctx context.Context, in writeCall) (*none, error) {
	mode, err := in.mode()
	if err != nil {
		return nil, err
	}
	return nil, h.use(ctx, in.file(), func(files fileTree) error { return files.WriteFile(in.file().path, mode, in.content()) })
}

func (h fileHandlers) extract(ctx context.Context, in uploadCall) (*none, error) {
	return nil, h.use(ctx, in.file(), func(files fileTree) error { return files.Extract(in.file().path, in.content()) })
}

func (h fileHandlers) remove(ctx context.Context, in fileCall) (*none, error) {
	return nil, h.use(ctx, in.file(), func(files fileTree) error { return files.Remove(in.file().path) })
}

func (h fileHandlers) move(ctx context.Context, in bodyCall[api.MoveRequest]) (*none, error) {
	owner, move := in.parts()
	return nil, h.use(ctx, fileRef{owner, move.From, move.User}, func(files fileTree) error { return files.Move(move.From, move.To) })
}

func (h fileHandlers) mkdir(ctx context.Context, in bodyCall[api.MkdirRequest]) (*none, error) {
	owner, dir := in.parts()
	return nil, h.use(ctx, fileRef{owner, dir.Path, dir.User}, func(files fileTree) error { return files.Mkdir(dir.Path) })
}

func (h fileHandlers) stat(ctx context.Context, in statCall) (api.FileEntry, error) {
	var entry *wire.FileEntry
	err := h.use(ctx, in.file(), func(files fileTree) (err error) {
		entry, err = files.Stat(in.file().path, in.follows())
		return err
	})
	return encodeFileEntry(entry), err
}

// list writes its array as the entries come, since a directory may have millions.
func (h fileHandlers) list(ctx context.Context, in fileCall) (*huma.StreamResponse, error) {
	return download(jsonType, func(reply *server.LateReply) error {
		before, last := "[", "[]\n"
		each := func(entry *wire.FileEntry) error {
			if _, err := io.WriteString(reply, before); err != nil {
				return err
			}
			before, last = ",", "]\n"
			return json.NewEncoder(reply).Encode(encodeFileEntry(entry))
		}
		err := h.use(ctx, in.file(), func(files fileTree) error { return files.ListDir(in.file().path, each) })
		if err == nil {
			_, err = io.WriteString(reply, last)
		}
		return err
	}), nil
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
