package client

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
)

const volumes = "/v1/volumes"

// Volumes lists the caller's volumes.
func (c volumeCalls) Volumes(ctx context.Context) ([]api.Volume, error) {
	return call[[]api.Volume](ctx, c.transport, http.MethodGet, volumes, nil)
}

// Volume describes a volume.
func (c volumeCalls) Volume(ctx context.Context, name string) (api.Volume, error) {
	return call[api.Volume](ctx, c.transport, http.MethodGet, volumes+segment(name), nil)
}

// CreateVolume makes an empty volume.
func (c volumeCalls) CreateVolume(ctx context.Context, name string) (api.Volume, error) {
	return call[api.Volume](ctx, c.transport, http.MethodPost, volumes, api.VolumeRequest{Name: name})
}

// CloneVolume makes the volume name, as a copy of source.
func (c volumeCalls) CloneVolume(ctx context.Context, source, name string) (api.Volume, error) {
	return call[api.Volume](ctx, c.transport, http.MethodPost, volumes+segment(source)+"/clone", api.VolumeRequest{Name: name})
}

// DeleteVolume erases a volume that no sandbox mounts.
func (c volumeCalls) DeleteVolume(ctx context.Context, name string) error {
	return c.transport.do(ctx, http.MethodDelete, volumes+segment(name), nil)
}

// VolumeFiles reaches a volume's files with no sandbox. Every path starts at its root, and none can be watched.
func (c volumeCalls) VolumeFiles(name string) Files {
	return Files{transport: c.transport, owner: volumes + segment(name)}
}
