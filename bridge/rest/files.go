package rest

import (
	"context"
	"io"
	"net/http"
	"reflect"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

const (
	filesPath, archivePath = sandboxPath + "/files", sandboxPath + "/archive"
	fileType, archiveType  = "application/octet-stream", "application/x-tar"
	fileEventsType         = "application/x-ndjson"
)

func (s *server) fileRoutes() {
	register(s, route{"read-file", http.MethodGet, filesPath, "Read a file", 0}, s.readFile)
	register(s, route{"write-file", http.MethodPut, filesPath, "Write a file, and make its parents", 0}.streamed(s), s.writeFile)
	register(s, route{"remove-file", http.MethodDelete, filesPath, "Remove a file, or a directory with all in it", 0}, s.removeFile)
	register(s, route{"list-files", http.MethodGet, filesPath + "/list", "List a directory", 0}, s.listFiles)
	registerJSON(s, route{"stat-file", http.MethodGet, filesPath + "/stat", "Describe a file", 0}, s.statFile)
	register(s, route{"move-file", http.MethodPost, filesPath + "/move", "Move a file or directory", 0}, s.moveFile)
	register(s, route{"make-folder", http.MethodPost, filesPath + "/mkdir", "Make a directory and its parents", 0}, s.makeDir)
	register(s, route{"watch-files", http.MethodGet, filesPath + "/watch", "Follow changes, one JSON object a line", 0}, s.watchFiles)
	register(s, route{"read-archive", http.MethodGet, archivePath, "A directory's contents as a tar", 0}, s.readArchive)
	register(s, route{"write-archive", http.MethodPut, archivePath, "Unpack a tar in a directory", 0}.streamed(s), s.writeArchive)
	s.documentFileStreams(filesPath, archivePath)
	s.api.OpenAPI().Paths[filesPath+"/watch"].Get.Responses["200"].Content = s.streamOf(fileEventsType, api.FileEvent{})
}

// streamOf documents a stream of such values, or with nil of bytes. huma cannot see its type.
func (s *server) streamOf(mediaType string, value any) map[string]*huma.MediaType {
	schema := &huma.Schema{Type: huma.TypeString, Format: "binary"}
	if value != nil {
		schema = s.api.OpenAPI().Components.Schemas.Schema(reflect.TypeOf(value), true, "")
	}
	return map[string]*huma.MediaType{mediaType: {Schema: schema}}
}

func (s *server) documentFileStreams(files, archive string) {
	paths := s.api.OpenAPI().Paths
	for path, mediaType := range map[string]string{files: fileType, archive: archiveType} {
		paths[path].Get.Responses["200"].Content = s.streamOf(mediaType, nil)
		paths[path].Put.RequestBody = &huma.RequestBody{Content: s.streamOf(mediaType, nil)}
	}
	paths[files+"/list"].Get.Responses["200"].Content = s.streamOf(jsonType, []api.FileEntry{})
}

// FileInput is exported because huma skips an embedded type that is not.
type FileInput struct {
	ID   string `path:"id"`
	Path string `query:"path" required:"true" doc:"A relative one starts where commands do"`
	User string `query:"user" doc:"Whose rights and ownership apply. Default: as for commands"`
}

func (s *server) onFile(ctx context.Context, in FileInput, operation func(*guest.Client, guest.Path) error) error {
	return s.Engine.Commands.Files(ctx, in.ID, in.Path, in.User, operation)
}

func (s *server) readFile(ctx context.Context, in *FileInput) (*huma.StreamResponse, error) {
	return download(fileType, func(reply *lateReply) error {
		return s.onFile(ctx, *in, func(c *guest.Client, path guest.Path) error { return c.ReadFile(ctx, path, reply) })
	}), nil
}

func (s *server) readArchive(ctx context.Context, in *FileInput) (*huma.StreamResponse, error) {
	return download(archiveType, func(reply *lateReply) error {
		return s.onFile(ctx, *in, func(c *guest.Client, path guest.Path) error { return c.Archive(ctx, path, reply) })
	}), nil
}

// sentBody is a request's body, whose failure is its sender's.
type sentBody struct{ reader io.Reader }

// Resolve takes the body unread.
func (b *sentBody) Resolve(request huma.Context) []error {
	b.reader = request.BodyReader()
	return nil
}

func (b sentBody) Read(buffer []byte) (int, error) {
	n, err := b.reader.Read(buffer)
	if err != nil && err != io.EOF { //nolint:errorlint // readers return it bare
		err = errdefs.Invalid.Errorf("the upload was cut off: %v", err) //nolint:errorlint // it must not pass for an end
	}
	return n, err
}

type writeFileInput struct {
	FileInput
	Mode string `query:"mode" doc:"In octal. Default: the old file's, or 0644"`
	sentBody
}

func parseMode(text string) (uint32, error) {
	if text == "" {
		return guest.KeepMode, nil
	}
	bits, err := strconv.ParseUint(strings.TrimPrefix(text, "0o"), 8, 12)
	if err != nil {
		return 0, errdefs.Invalid.Errorf("mode: %.60q is not an octal mode such as 0755", text)
	}
	return uint32(bits), nil
}

func (s *server) writeFile(ctx context.Context, in *writeFileInput) (*none, error) {
	mode, err := parseMode(in.Mode)
	if err != nil {
		return nil, err
	}
	return nil, s.onFile(ctx, in.FileInput, func(c *guest.Client, path guest.Path) error { return c.WriteFile(ctx, path, mode, in.sentBody) })
}

type writeArchiveInput struct {
	FileInput
	sentBody
}

func (s *server) writeArchive(ctx context.Context, in *writeArchiveInput) (*none, error) {
	return nil, s.onFile(ctx, in.FileInput, func(c *guest.Client, path guest.Path) error {
		return c.Extract(ctx, path, in.sentBody, guest.ExtractOptions{})
	})
}

func (s *server) removeFile(ctx context.Context, in *FileInput) (*none, error) {
	return nil, s.onFile(ctx, *in, func(c *guest.Client, path guest.Path) error { return c.Remove(ctx, path) })
}

func (s *server) moveFile(ctx context.Context, in *sandboxCall[api.MoveRequest]) (*none, error) {
	return nil, s.onFile(ctx, FileInput{in.ID, in.Body.From, in.Body.User}, func(c *guest.Client, path guest.Path) error {
		return c.Move(ctx, path, in.Body.To)
	})
}

func (s *server) makeDir(ctx context.Context, in *sandboxCall[api.MkdirRequest]) (*none, error) {
	return nil, s.onFile(ctx, FileInput{in.ID, in.Body.Path, in.Body.User}, func(c *guest.Client, path guest.Path) error {
		return c.Mkdir(ctx, path)
	})
}
