package snapshot

import (
	"cmp"
	"context"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/snapshot/objstore"
	"github.com/forkd/forkd/core/snapshot/transfer"
)

// Transfers moves snapshots out of the catalog and into it: as packs, or through an object store.
type Transfers struct{ catalog *Catalog }

// Transfer says where a snapshot goes to, or comes from.
type Transfer struct {
	URL    string          `json:"url"`
	Access objstore.Access `json:"access"`
	// Progress may be nil.
	Progress *transfer.Progress `json:"-"`
	// Verify makes a push read back what the store has, and fix it.
	Verify bool `json:"-"`
	// Lazy lets a pull end before the memory has arrived, if the memory backend can wait for a page.
	Lazy bool `json:"-"`
}

func (t Transfer) open(cache *transfer.Cache) (transfer.Link, error) {
	store, err := objstore.Open(t.URL, t.Access)
	return transfer.Link{Store: store, Cache: cache, Progress: cmp.Or(t.Progress, &transfer.Progress{}), Verify: t.Verify}, err
}

// Push stores a snapshot under a URL, and sends only what is not there yet.
func (s *Transfers) Push(ctx context.Context, tag string, t Transfer) (Summary, error) {
	manifest, err := s.catalog.Acquire(ctx, tag)
	if err != nil {
		return Summary{}, err
	}
	defer s.catalog.Release(ctx, manifest.Ref())
	_, err = s.send(ctx, manifest, t)
	return s.catalog.Summarize(manifest), err
}

func (s *Transfers) send(ctx context.Context, manifest *Manifest, t Transfer) (root objstore.Object, err error) {
	link, err := t.open(s.catalog.Cache)
	if err != nil {
		return root, err
	}
	contents, err := s.contentsOf(ctx, manifest)
	if err != nil {
		return root, err
	}
	defer s.catalog.Cache.Trim()
	return link.Publish(ctx, contents)
}

// Pull adds the snapshot at a URL under tag, or if that is empty under its own.
func (s *Transfers) Pull(ctx context.Context, tag string, replace bool, t Transfer) (Summary, error) {
	from, err := openSource(ctx, t, s.catalog.Cache, objstore.Object{})
	if err != nil {
		return Summary{}, err
	}
	return s.receive(ctx, from.manifest, tag, replace, func(d *Draft) ([]string, error) { return d.fetch(ctx, from) })
}

// receive adds another host's snapshot, whose files fill gives to a draft. Its ids are not trusted:
// fill returns new ones for the layers, and it has no ancestors here.
func (s *Transfers) receive(ctx context.Context, sent *Manifest, tag string, replace bool, fill func(*Draft) ([]string, error)) (Summary, error) {
	naming := Naming{Tag: cmp.Or(tag, sent.Tag), Labels: sent.Labels, Replace: replace}
	if err := cmp.Or(label.CheckTag(naming.Tag), sent.checkBootable()); err != nil {
		return Summary{}, err
	}
	d, err := s.catalog.NewDraft(ctx, naming, Charged)
	if err != nil {
		return Summary{}, err
	}
	defer d.Close(ctx, nil)
	manifest := sent.rootCopy()
	if manifest.Layers, err = fill(d); err != nil {
		return Summary{}, err
	}
	manifest.Brought, manifest.ImageLayers = s.catalog.ledger.broughtOf(manifest.blobs()), min(sent.ImageLayers, len(manifest.Layers)-1)
	return d.Publish(ctx, manifest)
}
