package snapshot

import (
	"cmp"
	"context"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// Transfer says where a snapshot goes to, or comes from.
type Transfer struct {
	URL    string          `json:"url"`
	Access objstore.Access `json:"access"`
	// Progress may be nil.
	Progress *transfer.Progress `json:"-"`
	// Verify makes a push read back what the store has, and mend it.
	Verify bool `json:"-"`
	// Lazy lets a pull end before the memory has arrived, if the memory backend can wait for a page.
	Lazy bool `json:"-"`
}

func (c *Catalog) link(t Transfer) (transfer.Link, error) {
	store, err := objstore.Open(t.URL, t.Access)
	return transfer.Link{Store: store, Cache: c.Cache, Progress: cmp.Or(t.Progress, &transfer.Progress{}), Verify: t.Verify}, err
}

// Push stores a snapshot under a URL, and sends only what is not there yet.
func (c *Catalog) Push(ctx context.Context, tag string, t Transfer) (Summary, error) {
	manifest, err := c.Acquire(ctx, tag)
	if err != nil {
		return Summary{}, err
	}
	defer c.Release(ctx, manifest.Ref())
	_, err = c.send(ctx, manifest, t)
	return c.Summarize(manifest), err
}

func (c *Catalog) send(ctx context.Context, manifest *Manifest, t Transfer) (root objstore.Object, err error) {
	link, err := c.link(t)
	if err != nil {
		return root, err
	}
	contents, err := c.contentsOf(ctx, manifest)
	if err != nil {
		return root, err
	}
	defer c.Cache.Trim()
	root, needed, err := link.Send(ctx, contents)
	if err != nil {
		return root, err
	}
	return root, link.Store.Publish(ctx, root, needed)
}

// Pull adds the snapshot at a URL under tag, or if that is empty under its own.
func (c *Catalog) Pull(ctx context.Context, tag string, replace bool, t Transfer) (Summary, error) {
	link, err := c.link(t)
	if err != nil {
		return Summary{}, err
	}
	root, err := link.Store.Resolve(ctx)
	if err != nil {
		return Summary{}, err
	}
	from, err := openSource(ctx, t, link, root)
	if err != nil {
		return Summary{}, err
	}
	naming := Naming{Tag: cmp.Or(tag, from.manifest.Tag), Labels: from.manifest.Labels, Replace: replace}
	if err := label.CheckTag(naming.Tag); err != nil {
		return Summary{}, err
	}
	if err := from.manifest.checkBootable(); err != nil {
		return Summary{}, err
	}
	d, err := c.newDraft(ctx, naming)
	if err != nil {
		return Summary{}, err
	}
	defer d.close(ctx, nil)
	// As with a pack, its ids are not trusted, and it has no ancestors here.
	manifest := from.manifest.rootCopy()
	if manifest.Layers, err = d.fetch(ctx, from); err != nil {
		return Summary{}, err
	}
	manifest.Brought, manifest.ImageLayers = c.broughtOf(manifest.blobs()), min(from.manifest.ImageLayers, len(manifest.Layers)-1)
	return d.publish(ctx, manifest)
}
