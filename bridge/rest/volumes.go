package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/volume"
)

const volumePath = "/v1/volumes/{name}"

func addVolumeRoutes(m *mux, volumes *volume.Manager) {
	reply := func(status volume.Status, err error) (api.Volume, error) { return encodeVolume(status), err }
	registerJSON(m, route{"list-volumes", http.MethodGet, "/v1/volumes", "List volumes", 0},
		func(ctx context.Context, _ *none) ([]api.Volume, error) {
			return encodeAll(volumes.List(ctx), encodeVolume), nil
		})
	registerJSON(m, route{"create-volume", http.MethodPost, "/v1/volumes", "Make an empty volume", http.StatusCreated},
		func(ctx context.Context, in *body[api.VolumeRequest]) (api.Volume, error) {
			return reply(volumes.Create(ctx, in.Body.Name))
		})
	registerJSON(m, route{"get-volume", http.MethodGet, volumePath, "Describe a volume", 0}, answering[nameInput](volumes.Get, encodeVolume))
	registerJSON(m, route{"clone-volume", http.MethodPost, volumePath + "/clone", "Make a volume that is a copy of this one", http.StatusCreated},
		func(ctx context.Context, in *namedCall[api.VolumeRequest]) (api.Volume, error) {
			return reply(volumes.Clone(ctx, in.Name, in.Body.Name))
		})
	register(m, route{"delete-volume", http.MethodDelete, volumePath, "Erase a volume that no sandbox mounts", 0}, doing[nameInput](volumes.Delete))
}

func encodeVolume(status volume.Status) api.Volume {
	return api.Volume{Name: status.Name, CreatedAtUnix: status.CreatedAt.Unix(), SizeBytes: status.Bytes, Sandboxes: status.Sandboxes}
}

func encodeMount(mount volume.Mount) api.Mount {
	return api.Mount{Name: mount.Name, HostPath: mount.HostPath, Path: mount.Path, ReadOnly: mount.ReadOnly}
}

// decodeMounts keeps none apart from not given.
func decodeMounts(mounts []api.Mount) []volume.Mount {
	if mounts == nil {
		return nil
	}
	return encodeAll(mounts, func(mount api.Mount) volume.Mount {
		return volume.Mount{Name: mount.Name, HostPath: mount.HostPath, Path: mount.Path, ReadOnly: mount.ReadOnly}
	})
}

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
