package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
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
	// A move and a mkdir share their bodies with a sandbox's, which may name a user.
	useAs := func(ctx context.Context, name, user string, work func(volume.Files) error) error {
		if user != "" {
			return errdefs.Invalid.Errorf("a volume takes neither user nor service: its files have no owners")
		}
		return volumes.Use(ctx, name, work)
	}
	registerDownload(m, route{"read-volume-file", http.MethodGet, files, "Read a volume's file", 0}, fileType, nil,
		func(ctx context.Context, in *VolumeFileInput, reply *server.LateReply) error {
			return volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.ReadFile(in.Path, reply) })
		})
	registerUpload(m, route{"write-volume-file", http.MethodPut, files, "Write a volume's file, and make its parents", 0}, fileType,
		func(ctx context.Context, in *writeInput) (*none, error) {
			mode, err := in.mode()
			if err != nil {
				return nil, err
			}
			return nil, volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.WriteFile(in.Path, mode, in.content()) })
		})
	register(m, route{"remove-volume-file", http.MethodDelete, files, "Remove a volume's file, or a directory with all in it", 0},
		func(ctx context.Context, in *VolumeFileInput) (*none, error) {
			return nil, volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.Remove(in.Path) })
		})
	registerDownload(m, route{"list-volume-files", http.MethodGet, files + "/list", "List a volume's directory", 0}, jsonType, []api.FileEntry{},
		func(ctx context.Context, in *VolumeFileInput, reply *server.LateReply) error {
			return writeListing(reply, func(each func(*wire.FileEntry) error) error {
				return volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.ListDir(in.Path, each) })
			})
		})
	registerJSON(m, route{"stat-volume-file", http.MethodGet, files + "/stat", "Describe a volume's file", 0},
		func(ctx context.Context, in *statInput) (api.FileEntry, error) {
			var entry *wire.FileEntry
			err := volumes.Use(ctx, in.Name, func(f volume.Files) (err error) {
				entry, err = f.Stat(in.Path, in.Follow)
				return err
			})
			return encodeFileEntry(entry), err
		})
	register(m, route{"move-volume-file", http.MethodPost, files + "/move", "Move a volume's file or directory", 0},
		func(ctx context.Context, in *namedCall[api.MoveRequest]) (*none, error) {
			return nil, useAs(ctx, in.Name, in.Body.User+in.Body.Service, func(f volume.Files) error { return f.Move(in.Body.From, in.Body.To) })
		})
	register(m, route{"make-volume-folder", http.MethodPost, files + "/mkdir", "Make a volume's directory and its parents", 0},
		func(ctx context.Context, in *namedCall[api.MkdirRequest]) (*none, error) {
			return nil, useAs(ctx, in.Name, in.Body.User+in.Body.Service, func(f volume.Files) error { return f.Mkdir(in.Body.Path) })
		})
	registerDownload(m, route{"read-volume-archive", http.MethodGet, archive, "A volume's directory as a tar", 0}, archiveType, nil,
		func(ctx context.Context, in *VolumeFileInput, reply *server.LateReply) error {
			return volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.Archive(ctx, in.Path, reply) })
		})
	registerUpload(m, route{"write-volume-archive", http.MethodPut, archive, "Unpack a tar in a volume's directory", 0}, archiveType,
		func(ctx context.Context, in *extractInput) (*none, error) {
			return nil, volumes.Use(ctx, in.Name, func(f volume.Files) error { return f.Extract(in.Path, in.content()) })
		})
}
