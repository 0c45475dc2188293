package snapshot

import (
	"context"
	"encoding/json"
	"io"
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/pack"
	"github.com/forkd/forkd/core/tenant"
)

// Pack writes an acquired snapshot as one stream: its chain, devices, kernel and image.
func (s *Transfers) Pack(ctx context.Context, manifest *Manifest, w io.Writer) error {
	contents, err := s.contentsOf(ctx, manifest)
	if err != nil {
		return err
	}
	return pack.Write(ctx, w, contents)
}

func (s *Transfers) contentsOf(ctx context.Context, manifest *Manifest) (contents pack.Contents, err error) {
	if err := s.catalog.layers.lazy.await(ctx, manifest.Layers); err != nil {
		return contents, err
	}
	contents = pack.Contents{State: s.catalog.statePath(manifest.ID), Blobs: map[image.Digest]string{}}
	if contents.Layers, err = s.catalog.layers.openPersisted(ctx, manifest.Layers); err != nil {
		return contents, err
	}
	contents.Layers = manifest.View(contents.Layers)
	for _, blob := range manifest.blobs() {
		contents.Blobs[blob] = s.catalog.Images.Path(blob)
	}
	contents.Manifest, err = json.Marshal(manifest)
	return contents, err
}

// Unpack adds a pack's snapshot under tag, or if that is empty under its own.
func (s *Transfers) Unpack(ctx context.Context, tag string, replace bool, stream io.Reader) (Summary, error) {
	reader, err := pack.Open(stream)
	if err != nil {
		return Summary{}, err
	}
	defer reader.Close()
	packed, err := parseManifest(reader.Manifest, "the pack's manifest")
	if err != nil {
		return Summary{}, err
	}
	return s.receive(ctx, packed, tag, replace, func(d *Draft) ([]string, error) { return d.unpack(ctx, reader, packed) })
}

// unpack gives the draft a pack's device state, blobs and layers, and returns the chain.
func (d *Draft) unpack(ctx context.Context, reader *pack.Reader, packed *Manifest) (chain []string, err error) {
	contents, err := d.extract(ctx, reader, packed)
	if err != nil {
		return nil, err
	}
	for part, mib := range map[layer.Part]int64{layer.Memory: packed.Machine.MemoryMiB, layer.Disk: packed.Machine.DiskMiB} {
		if size, err := contents.Layers.Size(part); err != nil || size != mib<<20 {
			return nil, errdefs.Invalid.Errorf("the pack's layers do not have the %d MiB of %s that its manifest declares", mib, part)
		}
	}
	for _, blob := range packed.blobs() {
		if d.catalog.Images.Has(blob) {
			continue
		} else if contents.Blobs[blob] == "" {
			return nil, errLacks(blob)
		} else if err := d.adoptBlob(contents.Blobs[blob], blob); err != nil {
			return nil, err
		}
	}
	for _, unpacked := range contents.Layers {
		id, err := d.AddLayer(ctx, unpacked.Dir)
		if err != nil {
			return nil, err
		}
		chain = append(chain, id)
	}
	return chain, os.Rename(contents.State, d.StatePath())
}

// extract counts the pack's declared size against the owner's quota while it is written.
func (d *Draft) extract(ctx context.Context, reader *pack.Reader, packed *Manifest) (pack.Contents, error) {
	c, owner := d.catalog, d.naming.Owner
	for _, blob := range packed.blobs() {
		// Knowing the digest of another's image must not be enough to boot it.
		if owner != tenant.Admin && !reader.Carries(blob) {
			return pack.Contents{}, errLacks(blob)
		}
	}
	space := reader.Space(c.Images.Has)
	if err := c.Tenants.ChargeDisk(owner, space); err != nil {
		return pack.Contents{}, err
	}
	defer c.Tenants.CountDisk(owner, -space)
	return reader.Extract(ctx, d.LayerDir(), c.Images.Has)
}

func errLacks(blob image.Digest) error {
	return errdefs.Invalid.Errorf("the pack lacks %s, which its manifest names", blob)
}
