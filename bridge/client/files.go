package client

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"net/http"
	"net/url"
	"unicode/utf8"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// Files reaches one sandbox's or volume's files. A relative path starts where commands do.
type Files struct {
	transport *transport
	// owner is the route of the sandbox or volume.
	owner, user, service string
}

// Files acts with the rights of user, or if that is empty, of the one that commands run as.
func (c *Client) Files(id, user string) Files {
	return Files{transport: c.transport, owner: sandboxes + segment(id), user: user}
}

// InService returns the files of a Compose service's container.
func (f Files) InService(name string) Files {
	f.service = name
	return f
}

// route takes further parameters as names and values in turn.
func (f Files) route(route, path string, more ...string) string {
	query := url.Values{"path": {path}}
	if f.user != "" {
		query.Set("user", f.user)
	}
	if f.service != "" {
		query.Set("service", f.service)
	}
	for i := 0; i < len(more); i += 2 {
		query.Set(more[i], more[i+1])
	}
	return f.owner + route + "?" + query.Encode()
}

// Open streams a file. Reading fails if the stream is cut short. Close it.
func (f Files) Open(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.transport.open(ctx, f.route("/files", path))
}

// Write makes or replaces a file, and its parents. If content fails, the old file stays.
// With a mode of 0 a file keeps its permissions, and a new one gets 0644.
func (f Files) Write(ctx context.Context, path string, mode fs.FileMode, content io.Reader) error {
	if mode.Perm() == 0 {
		return f.transport.do(ctx, http.MethodPut, f.route("/files", path), content)
	}
	return f.transport.do(ctx, http.MethodPut, f.route("/files", path, "mode", fmt.Sprintf("%#o", mode.Perm())), content)
}

// Archive streams a directory's contents as a tar, as Open does a file. The guest chooses its names: trust none.
func (f Files) Archive(ctx context.Context, path string) (io.ReadCloser, error) {
	return f.transport.open(ctx, f.route("/archive", path))
}

// Extract unpacks a tar in a directory, which it makes if need be.
func (f Files) Extract(ctx context.Context, path string, archive io.Reader) error {
	return f.transport.do(ctx, http.MethodPut, f.route("/archive", path), archive)
}

// Stat describes a file, or what a symbolic link leads to.
func (f Files) Stat(ctx context.Context, path string) (api.FileEntry, error) {
	return call[api.FileEntry](ctx, f.transport, http.MethodGet, f.route("/files/stat", path, "follow", "true"), nil)
}

// Lstat describes a file, or a symbolic link itself.
func (f Files) Lstat(ctx context.Context, path string) (api.FileEntry, error) {
	return call[api.FileEntry](ctx, f.transport, http.MethodGet, f.route("/files/stat", path), nil)
}

// List describes what is in a directory.
func (f Files) List(ctx context.Context, path string) ([]api.FileEntry, error) {
	return call[[]api.FileEntry](ctx, f.transport, http.MethodGet, f.route("/files/list", path), nil)
}

// Remove deletes a file, a link, or a directory with all in it.
func (f Files) Remove(ctx context.Context, path string) error {
	return f.transport.do(ctx, http.MethodDelete, f.route("/files", path), nil)
}

// Move gives a file or directory a new path, and makes that path's parents.
func (f Files) Move(ctx context.Context, from, to string) error {
	return f.post(ctx, "/files/move", api.MoveRequest{From: from, To: to, User: f.user, Service: f.service}, from, to)
}

// Mkdir makes a directory and its parents. It may exist already.
func (f Files) Mkdir(ctx context.Context, path string) error {
	return f.post(ctx, "/files/mkdir", api.MkdirRequest{Path: path, User: f.user, Service: f.service}, path)
}

func (f Files) post(ctx context.Context, route string, request any, paths ...string) error {
	for _, path := range paths {
		if !utf8.ValidString(path) { // the encoder would change it in silence
			return errdefs.Invalid.Errorf("%q is not UTF-8, which this call needs", path)
		}
	}
	return f.transport.do(ctx, http.MethodPost, f.owner+route, request)
}

// Watch yields an event of the type "ready", and then each change to a file or in a directory.
// Unless the loop is left, its last step has an error.
func (f Files) Watch(ctx context.Context, path string, recursive bool) iter.Seq2[api.FileEvent, error] {
	return func(yield func(api.FileEvent, error) bool) {
		stream, err := f.transport.open(ctx, f.route("/files/watch", path, "recursive", fmt.Sprint(recursive)))
		if err != nil {
			yield(api.FileEvent{}, err)
			return
		}
		defer stream.Close()
		for lines := json.NewDecoder(stream); ; {
			var event api.FileEvent
			if err = lines.Decode(&event); err != nil {
				err = errdefs.Unavailable.Errorf("the watch broke off: %w", err)
			} else if event.Type == "error" {
				err = &api.Error{Message: event.Error, Code: event.Code}
			}
			if !yield(event, err) || err != nil {
				return
			}
		}
	}
}
