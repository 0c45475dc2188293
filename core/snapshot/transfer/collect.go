package transfer

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot/objstore"
)

// Needs is what a collection must keep.
type Needs struct {
	// Snapshots are names whose snapshots stay, and Others are names that stay with only the object that they point at.
	Snapshots, Others []string
	// Roots and Objects are the same two, for what may have no name.
	Roots, Objects []objstore.Object
}

// Collected is what a collection has removed, or would.
type Collected struct {
	Names, Objects   int
	Bytes, KeptBytes int64
	// IsRegistry means that only names were looked at. The registry frees their objects.
	IsRegistry bool
}

// collector marks what is needed.
type collector struct {
	link  Link
	needs func(ctx context.Context, names []string) (Needs, error)
	// below has what each root or index needs, so that the second pass fetches only what is new.
	below sync.Map
}

// Collect removes the names and objects that are not needed. needs gets the store's names, and is asked again once pushes are held back.
func Collect(ctx context.Context, store *objstore.Store, dryRun bool, needs func(ctx context.Context, names []string) (Needs, error)) (Collected, error) {
	c := &collector{link: Link{Store: store, Progress: &Progress{}}, needs: needs}
	objects, err := store.Objects(ctx)
	if err != nil {
		return Collected{}, err
	}
	dead, err := c.findDead(ctx, objects)
	if err != nil || dryRun || dead.Names+dead.Objects == 0 {
		return dead.Collected, err
	}
	err = store.Collecting(ctx, func(ctx context.Context) (err error) {
		if dead, err = c.findDead(ctx, objects); err != nil {
			return err
		}
		// The names go first, so that none is left without its objects.
		if err := each(ctx, dead.names, func(ctx context.Context, name string) error { return store.Named(name).Unpublish(ctx) }); err != nil {
			return err
		}
		return each(ctx, dead.objects, store.Remove)
	})
	return dead.Collected, err
}

func each[Item any](ctx context.Context, items []Item, do func(context.Context, Item) error) error {
	group, working := errgroup.WithContext(ctx)
	group.SetLimit(4 * workers)
	for _, item := range items {
		group.Go(func() error {
			if err := context.Cause(working); err != nil {
				return err
			}
			return do(working, item)
		})
	}
	return group.Wait()
}

type garbage struct {
	Collected
	names   []string
	objects []objstore.Object
}

func (c *collector) findDead(ctx context.Context, objects []objstore.Object) (dead garbage, err error) {
	names, err := c.link.Store.Names(ctx)
	if dead.IsRegistry = c.link.Store.IsRegistry(); err != nil {
		return dead, err
	} else if len(names)+len(objects) == 0 {
		return dead, errdefs.NotFound.Errorf("%s holds no snapshots: give the path that they were pushed to, without a snapshot's name", c.link.Store.URL)
	}
	needs, err := c.needs(ctx, names)
	if err != nil {
		return dead, err
	}
	kept := map[string]bool{}
	for _, name := range slices.Concat(needs.Snapshots, needs.Others) {
		kept[name] = true
	}
	dead.names = slices.DeleteFunc(slices.Clone(names), func(name string) bool { return kept[name] })
	if dead.Names = len(dead.names); dead.IsRegistry {
		return dead, nil
	}
	live, err := c.mark(ctx, needs)
	for _, o := range objects {
		if _, isLive := live.Load(o.SHA256); isLive {
			dead.KeptBytes += o.Size
		} else {
			dead.objects, dead.Objects, dead.Bytes = append(dead.objects, o), dead.Objects+1, dead.Bytes+o.Size
		}
	}
	return dead, err
}

// mark returns the hashes of all that is needed.
func (c *collector) mark(ctx context.Context, needs Needs) (*sync.Map, error) {
	live := &sync.Map{}
	markOne := func(_ context.Context, o objstore.Object) error { live.Store(o.SHA256, true); return nil }
	markRoot := func(ctx context.Context, root objstore.Object) error {
		indexes, err := c.neededBy(ctx, root, live, c.readRoot)
		for _, index := range indexes {
			chunks, failure := c.neededBy(ctx, index, live, c.readIndex)
			for _, chunk := range chunks {
				live.Store(chunk.SHA256, true)
			}
			err = errors.Join(err, failure)
		}
		return err
	}
	byName := func(mark func(context.Context, objstore.Object) error) func(context.Context, string) error {
		return func(ctx context.Context, name string) error {
			o, err := c.link.Store.Named(name).Resolve(ctx)
			if err == nil {
				err = mark(ctx, o)
			}
			if err != nil && !errors.Is(err, errdefs.NotFound) { // or it has just been deleted
				return fmt.Errorf("nothing was removed, since %.200s cannot be read: %w", name, err)
			}
			return nil
		}
	}
	return live, errors.Join(
		each(ctx, needs.Snapshots, byName(markRoot)), each(ctx, needs.Others, byName(markOne)),
		each(ctx, needs.Roots, markRoot), each(ctx, needs.Objects, markOne))
}

// neededBy marks a root or an index, and returns what that needs.
func (c *collector) neededBy(ctx context.Context, o objstore.Object, live *sync.Map, read func(context.Context, objstore.Object) ([]objstore.Object, error)) ([]objstore.Object, error) {
	live.Store(o.SHA256, true)
	if known, ok := c.below.Load(o); ok {
		return known.([]objstore.Object), nil
	}
	needed, err := read(ctx, o)
	if err == nil {
		c.below.Store(o, needed)
	} else if errors.Is(err, objstore.ErrDamaged) { // nothing can be reached through it, and a new push sends all that is missing
		err = nil
	}
	return needed, err
}

func (c *collector) readRoot(ctx context.Context, o objstore.Object) ([]objstore.Object, error) {
	root, err := c.link.Root(ctx, o)
	if err != nil {
		return nil, err
	}
	indexes := []objstore.Object{root.State.Index}
	for _, file := range root.Blobs {
		indexes = append(indexes, file.Index)
	}
	for _, parts := range root.Layers {
		for _, file := range parts {
			indexes = append(indexes, file.Index)
		}
	}
	return indexes, nil
}

func (c *collector) readIndex(ctx context.Context, o objstore.Object) (chunks []objstore.Object, err error) {
	index, err := c.link.Index(ctx, File{Index: o})
	if err != nil {
		return nil, err
	}
	for _, listed := range index.Chunks {
		chunks = append(chunks, listed.Object)
	}
	return chunks, nil
}
