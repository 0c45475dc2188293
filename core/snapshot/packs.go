package snapshot

import (
	"cmp"
	"context"
	"encoding/json"
	"io"
	"os"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/snapshot/pack"
	"github.com/forkd/forkd/core/tenant"
)

// Pack writes a held snapshot as one stream: its chain, devices, kernel and image.
func (c *Catalog) Pack(ctx context.Context, manifest *Manifest, w io.Writer) error {
	contents, err := c.contentsOf(ctx, manifest)
	if err != nil {
		return err
	}
	return pack.Write(ctx, w, contents)
}

func (c *Catalog) contentsOf(ctx context.Context, manifest *Manifest) (contents pack.Contents, err error) {
	if err := c.arrivals.await(ctx, manifest.Layers); err != nil {
		return contents, err
	}
	contents = pack.Contents{State: c.statePath(manifest.ID), Blobs: map[image.Digest]string{}}
	if contents.Layers, err = c.openPersisted(ctx, manifest.Layers); err != nil {
		return contents, err
	}
	for _, blob := range manifest.blobs() {
		contents.Blobs[blob] = c.Images.Path(blob)
	}
	contents.Manifest, err = json.Marshal(manifest)
	return contents, err
}

// Unpack adds a pack's snapshot under tag, or if that is empty under its own.
func (c *Catalog) Unpack(ctx context.Context, tag string, replace bool, stream io.Reader) (Summary, error) {
	reader, err := pack.Open(stream)
	if err != nil {
		return Summary{}, err
	}
	defer reader.Close()
	packed, err := parseManifest(reader.Manifest, "the pack's manifest")
	if err != nil {
		return Summary{}, err
	}
	naming := Naming{Tag: cmp.Or(tag, packed.Tag), Labels: packed.Labels, Replace: replace}
	if err := label.CheckTag(naming.Tag); err != nil {
		return Summary{}, err
	}
	if err := packed.checkBootable(); err != nil {
		return Summary{}, err
	}
	d, err := c.newDraft(ctx, naming)
	if err != nil {
		return Summary{}, err
	}
	defer d.close(ctx, nil)
	contents, err := d.extract(ctx, reader, packed)
	if err != nil {
		return Summary{}, err
	}
	if err := c.checkComplete(packed, contents); err != nil {
		return Summary{}, err
	}
	// Its ids are not trusted: the layers get new ones, and it has no ancestors here.
	manifest := packed.rootCopy()
	manifest.Brought = nil
	for _, unpacked := range contents.Layers {
		id, err := d.addLayer(ctx, unpacked.Dir)
		if err != nil {
			return Summary{}, err
		}
		manifest.Layers = append(manifest.Layers, id)
	}
	for _, blob := range manifest.blobs() {
		if !c.Images.Has(blob) {
			if err := d.adoptBlob(contents.Blobs[blob], blob); err != nil {
				return Summary{}, err
			}
		}
	}
	manifest.Brought = c.broughtOf(manifest.blobs())
	manifest.ImageLayers = min(packed.ImageLayers, len(manifest.Layers)-1)
	if err := os.Rename(contents.State, d.path(stateFile)); err != nil {
		return Summary{}, err
	}
	return d.publish(ctx, manifest)
}

// extract holds the pack's declared size against the owner's quota while it is written.
func (d *draft) extract(ctx context.Context, reader *pack.Reader, packed *Manifest) (pack.Contents, error) {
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
	return reader.Extract(ctx, d.layerDir(), c.Images.Has)
}

func errLacks(blob image.Digest) error {
	return errdefs.Invalid.Errorf("the pack lacks %s, which its manifest names", blob)
}

func (c *Catalog) checkComplete(manifest *Manifest, contents pack.Contents) error {
	for part, mib := range map[layer.Part]int64{layer.Memory: manifest.Machine.MemoryMiB, layer.Disk: manifest.Machine.DiskMiB} {
		if size, err := contents.Layers.Size(part); err != nil || size != mib<<20 {
			return errdefs.Invalid.Errorf("the pack's layers do not have the %d MiB of %s that its manifest declares", mib, part)
		}
	}
	for _, blob := range manifest.blobs() {
		if contents.Blobs[blob] == "" && !c.Images.Has(blob) {
			return errLacks(blob)
		}
	}
	return nil
}
