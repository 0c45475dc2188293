package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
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
	registerJSON(m, route{"get-volume", http.MethodGet, volumePath, "Describe a volume", 0},
		func(ctx context.Context, in *nameInput) (api.Volume, error) {
			return reply(volumes.Get(ctx, in.Name))
		})
	registerJSON(m, route{"clone-volume", http.MethodPost, volumePath + "/clone", "Make a volume that is a copy of this one", http.StatusCreated},
		func(ctx context.Context, in *namedCall[api.VolumeRequest]) (api.Volume, error) {
			return reply(volumes.Clone(ctx, in.Name, in.Body.Name))
		})
	register(m, route{"delete-volume", http.MethodDelete, volumePath, "Erase a volume that no sandbox mounts", 0},
		func(ctx context.Context, in *nameInput) (*none, error) { return nil, volumes.Delete(ctx, in.Name) })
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
