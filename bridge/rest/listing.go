package rest

import (
	"context"
	"encoding/json"
	"io"
	"path"
	"syscall"
	"unicode/utf8"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

type statFileInput struct {
	FileInput
	Follow bool `query:"follow" doc:"Describe what a symbolic link leads to"`
}

func (s *server) statFile(ctx context.Context, in *statFileInput) (api.FileEntry, error) {
	var entry *wire.FileEntry
	err := s.onFile(ctx, in.FileInput, func(c *guest.Client, path guest.Path) (err error) {
		entry, err = c.Stat(ctx, path, in.Follow)
		return err
	})
	return encodeFileEntry(entry), err
}

func (s *server) listFiles(ctx context.Context, in *FileInput) (*huma.StreamResponse, error) {
	return listing(func(each func(*wire.FileEntry) error) error {
		return s.onFile(ctx, *in, func(c *guest.Client, path guest.Path) error { return c.ListDir(ctx, path, each) })
	}), nil
}

// listing writes its array as the entries come, since a directory may have millions.
func listing(list func(each func(*wire.FileEntry) error) error) *huma.StreamResponse {
	return download(jsonType, func(reply *lateReply) error {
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
	})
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

func (s *server) watchFiles(ctx context.Context, in *watchFilesInput) (*huma.StreamResponse, error) {
	return download(fileEventsType, func(reply *lateReply) error {
		lines := json.NewEncoder(reply)
		err := s.onFile(ctx, in.FileInput, func(c *guest.Client, path guest.Path) error {
			return c.Watch(ctx, path, in.Recursive, func(event *wire.FileEvent) error {
				change, known := fileChanges[event.GetChange()]
				if !known {
					return nil
				}
				defer reply.flush()
				return lines.Encode(api.FileEvent{Type: change, Path: string(event.GetPath()), PathBase64: unlessUTF8(event.GetPath())})
			})
		})
		if err == nil || !reply.begun {
			return err
		}
		return lines.Encode(api.FileEvent{Type: "error", Error: err.Error(), Code: errdefs.ClassOf(err)})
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
