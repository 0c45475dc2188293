package rest

import (
	"context"
	"io"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
)

// FileInput is exported because huma skips an embedded type that is not.
type FileInput struct {
	ID   string `path:"id"`
	Path string `query:"path" required:"true" doc:"A relative one starts where commands do"`
	User string `query:"user" doc:"Whose rights and ownership apply. Default: as for commands"`
}

func (in FileInput) file() fileRef { return fileRef{in.ID, in.Path, in.User} }

func addFileRoutes(m *mux, service *commands.Service) {
	const filesPath, archivePath = sandboxPath + "/files", sandboxPath + "/archive"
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
	h := fileHandlers{func(ctx context.Context, file fileRef, work func(fileTree) error) error {
		return service.Files(ctx, file.owner, file.path, file.user, func(c *guest.Client, path guest.Path) error { return work(guestTree{ctx, c, path}) })
	}}
	register(m, route{"read-file", http.MethodGet, filesPath, "Read a file", 0}, taking[FileInput](h.read))
	register(m, route{"write-file", http.MethodPut, filesPath, "Write a file, and make its parents", 0}.streamed(m), taking[writeInput](h.write))
	register(m, route{"remove-file", http.MethodDelete, filesPath, "Remove a file, or a directory with all in it", 0}, taking[FileInput](h.remove))
	register(m, route{"list-files", http.MethodGet, filesPath + "/list", "List a directory", 0}, taking[FileInput](h.list))
	registerJSON(m, route{"stat-file", http.MethodGet, filesPath + "/stat", "Describe a file", 0}, taking[statInput](h.stat))
	register(m, route{"move-file", http.MethodPost, filesPath + "/move", "Move a file or directory", 0}, taking[sandboxCall[api.MoveRequest]](h.move))
	register(m, route{"make-folder", http.MethodPost, filesPath + "/mkdir", "Make a directory and its parents", 0}, taking[sandboxCall[api.MkdirRequest]](h.mkdir))
	register(m, route{"watch-files", http.MethodGet, filesPath + "/watch", "Follow changes, one JSON object a line", 0}, watchFiles(service))
	register(m, route{"read-archive", http.MethodGet, archivePath, "A directory's contents as a tar", 0}, taking[FileInput](h.archive))
	register(m, route{"write-archive", http.MethodPut, archivePath, "Unpack a tar in a directory", 0}.streamed(m), taking[extractInput](h.extract))
	m.documentFileStreams(filesPath, archivePath)
	m.api.OpenAPI().Paths[filesPath+"/watch"].Get.Responses["200"].Content = m.streamOf(linesType, api.FileEvent{})
}

// guestTree is a guest's files, for one call.
type guestTree struct {
	ctx    context.Context
	client *guest.Client
	// base has the directory and the user.
	base guest.Path
}

func (g guestTree) at(name string) guest.Path {
	g.base.Name = name
	return g.base
}

func (g guestTree) ReadFile(name string, w io.Writer) error {
	return g.client.ReadFile(g.ctx, g.at(name), w)
}
func (g guestTree) Remove(name string) error   { return g.client.Remove(g.ctx, g.at(name)) }
func (g guestTree) Move(from, to string) error { return g.client.Move(g.ctx, g.at(from), to) }
func (g guestTree) Mkdir(name string) error    { return g.client.Mkdir(g.ctx, g.at(name)) }

func (g guestTree) WriteFile(name string, mode uint32, content io.Reader) error {
	return g.client.WriteFile(g.ctx, g.at(name), mode, content)
}

func (g guestTree) Stat(name string, follow bool) (*wire.FileEntry, error) {
	return g.client.Stat(g.ctx, g.at(name), follow)
}

func (g guestTree) ListDir(name string, each func(*wire.FileEntry) error) error {
	return g.client.ListDir(g.ctx, g.at(name), each)
}

func (g guestTree) Archive(ctx context.Context, dir string, w io.Writer) error {
	return g.client.Archive(ctx, g.at(dir), w)
}

func (g guestTree) Extract(dir string, archive io.Reader) error {
	return g.client.Extract(g.ctx, g.at(dir), archive, guest.ExtractOptions{})
}

type watchFilesInput struct {
	FileInput
	Recursive bool `query:"recursive" doc:"Also watch the directories below, present and future"`
}

var fileChanges = map[wire.FileChange]string{
	wire.FileChange_FILE_CHANGE_READY:    "ready",
	wire.FileChange_FILE_CHANGE_CREATED:  "created",
	wire.FileChange_FILE_CHANGE_MODIFIED: "modified",
	wire.FileChange_FILE_CHANGE_REMOVED:  "removed",
	wire.FileChange_FILE_CHANGE_OVERFLOW: "overflow",
}

func watchFiles(service *commands.Service) func(context.Context, *watchFilesInput) (*huma.StreamResponse, error) {
	return func(ctx context.Context, in *watchFilesInput) (*huma.StreamResponse, error) {
		return download(linesType, func(reply *server.LateReply) error {
			err := service.Files(ctx, in.ID, in.Path, in.User, func(c *guest.Client, path guest.Path) error {
				return c.Watch(ctx, path, in.Recursive, func(event *wire.FileEvent) error {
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
		}), nil
	}
}
