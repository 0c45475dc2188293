package rest

import (
	"context"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/volume"
)

func (s *server) volumeFileRoutes() {
	const files, archive = volumePath + "/files", volumePath + "/archive"
	register(s, route{"read-volume-file", http.MethodGet, files, "Read a volume's file", 0}, s.readVolumeFile)
	register(s, route{"write-volume-file", http.MethodPut, files, "Write a volume's file, and make its parents", 0}.streamed(s), s.writeVolumeFile)
	register(s, route{"remove-volume-file", http.MethodDelete, files, "Remove a volume's file, or a directory with all in it", 0}, s.removeVolumeFile)
	register(s, route{"list-volume-files", http.MethodGet, files + "/list", "List a volume's directory", 0}, s.listVolumeFiles)
	registerJSON(s, route{"stat-volume-file", http.MethodGet, files + "/stat", "Describe a volume's file", 0}, s.statVolumeFile)
	register(s, route{"move-volume-file", http.MethodPost, files + "/move", "Move a volume's file or directory", 0}, s.moveVolumeFile)
	register(s, route{"make-volume-folder", http.MethodPost, files + "/mkdir", "Make a volume's directory and its parents", 0}, s.makeVolumeDir)
	register(s, route{"read-volume-archive", http.MethodGet, archive, "A volume's directory as a tar", 0}, s.readVolumeArchive)
	register(s, route{"write-volume-archive", http.MethodPut, archive, "Unpack a tar in a volume's directory", 0}.streamed(s), s.writeVolumeArchive)
	s.documentFileStreams(files, archive)
}

// VolumeFileInput is exported for the same reason as FileInput.
type VolumeFileInput struct {
	Name string `path:"name"`
	Path string `query:"path" required:"true" doc:"From the volume's root"`
}

func (s *server) readVolumeFile(ctx context.Context, in *VolumeFileInput) (*huma.StreamResponse, error) {
	return download(fileType, func(reply *lateReply) error {
		return s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.ReadFile(in.Path, reply) })
	}), nil
}

func (s *server) readVolumeArchive(ctx context.Context, in *VolumeFileInput) (*huma.StreamResponse, error) {
	return download(archiveType, func(reply *lateReply) error {
		return s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.Archive(ctx, in.Path, reply) })
	}), nil
}

func (s *server) listVolumeFiles(ctx context.Context, in *VolumeFileInput) (*huma.StreamResponse, error) {
	return listing(func(each func(*wire.FileEntry) error) error {
		return s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.ListDir(in.Path, each) })
	}), nil
}

type statVolumeFileInput struct {
	VolumeFileInput
	Follow bool `query:"follow" doc:"Describe what a symbolic link leads to"`
}

func (s *server) statVolumeFile(ctx context.Context, in *statVolumeFileInput) (api.FileEntry, error) {
	var entry *wire.FileEntry
	err := s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) (err error) {
		entry, err = files.Stat(in.Path, in.Follow)
		return err
	})
	return encodeFileEntry(entry), err
}

type writeVolumeFileInput struct {
	VolumeFileInput
	Mode string `query:"mode" doc:"In octal. Default: the old file's, or 0644"`
	sentBody
}

func (s *server) writeVolumeFile(ctx context.Context, in *writeVolumeFileInput) (*none, error) {
	mode, err := parseMode(in.Mode)
	if err != nil {
		return nil, err
	}
	return nil, s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.WriteFile(in.Path, mode, in.sentBody) })
}

type writeVolumeArchiveInput struct {
	VolumeFileInput
	sentBody
}

func (s *server) writeVolumeArchive(ctx context.Context, in *writeVolumeArchiveInput) (*none, error) {
	return nil, s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.Extract(in.Path, in.sentBody) })
}

func (s *server) removeVolumeFile(ctx context.Context, in *VolumeFileInput) (*none, error) {
	return nil, s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.Remove(in.Path) })
}

var errVolumeUser = errdefs.Invalid.Errorf("user: a volume's files have no owners")

func (s *server) moveVolumeFile(ctx context.Context, in *volumeCall[api.MoveRequest]) (*none, error) {
	if in.Body.User != "" {
		return nil, errVolumeUser
	}
	return nil, s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.Move(in.Body.From, in.Body.To) })
}

func (s *server) makeVolumeDir(ctx context.Context, in *volumeCall[api.MkdirRequest]) (*none, error) {
	if in.Body.User != "" {
		return nil, errVolumeUser
	}
	return nil, s.Engine.Volumes.Use(ctx, in.Name, func(files volume.Files) error { return files.Mkdir(in.Body.Path) })
}
