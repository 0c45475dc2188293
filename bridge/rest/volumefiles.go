package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/volume"
)

// VolumeFileInput is exported for the same reason as FileInput.
type VolumeFileInput struct {
	Name string `path:"name"`
	Path string `query:"path" required:"true" doc:"From the volume's root"`
}

func (in VolumeFileInput) file() fileRef { return fileRef{owner: in.Name, path: in.Path} }

func addVolumeFileRoutes(m *mux, volumes *volume.Manager) {
	const files, archive = volumePath + "/files", volumePath + "/archive"
	type (
		statInput struct {
			VolumeFileInput
			FollowInput
		}
		writeInput struct {
			VolumeFileInput
			ModeInput
			rawRequest
		}
		extractInput struct {
			VolumeFileInput
			rawRequest
		}
	)
	h := fileHandlers{func(ctx context.Context, file fileRef, work func(fileTree) error) error {
		if file.user != "" {
			return errdefs.Invalid.Errorf("user: a volume's files have no owners")
		}
		return volumes.Use(ctx, file.owner, func(files volume.Files) error { return work(files) })
	}}
	register(m, route{"read-volume-file", http.MethodGet, files, "Read a volume's file", 0}, taking[VolumeFileInput](h.read))
	register(m, route{"write-volume-file", http.MethodPut, files, "Write a volume's file, and make its parents", 0}.streamed(m), taking[writeInput](h.write))
	register(m, route{"remove-volume-file", http.MethodDelete, files, "Remove a volume's file, or a directory with all in it", 0}, taking[VolumeFileInput](h.remove))
	register(m, route{"list-volume-files", http.MethodGet, files + "/list", "List a volume's directory", 0}, taking[VolumeFileInput](h.list))
	registerJSON(m, route{"stat-volume-file", http.MethodGet, files + "/stat", "Describe a volume's file", 0}, taking[statInput](h.stat))
	register(m, route{"move-volume-file", http.MethodPost, files + "/move", "Move a volume's file or directory", 0}, taking[namedCall[api.MoveRequest]](h.move))
	register(m, route{"make-volume-folder", http.MethodPost, files + "/mkdir", "Make a volume's directory and its parents", 0}, taking[namedCall[api.MkdirRequest]](h.mkdir))
	register(m, route{"read-volume-archive", http.MethodGet, archive, "A volume's directory as a tar", 0}, taking[VolumeFileInput](h.archive))
	register(m, route{"write-volume-archive", http.MethodPut, archive, "Unpack a tar in a volume's directory", 0}.streamed(m), taking[extractInput](h.extract))
	m.documentFileStreams(files, archive)
}
