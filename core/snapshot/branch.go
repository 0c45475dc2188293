package snapshot

import (
	"cmp"
	"context"
	"time"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/vm"
)

// BranchOptions say how to save an instance.
type BranchOptions struct {
	// Naming has no tag for a snapshot that lasts only while it is referenced.
	Naming
	// Env is the guest's environment.
	Env []string
	// Full starts a chain of its own.
	Full bool
	// Hold leaves the guest stopped, and makes the snapshot durable: it is about to be the only copy.
	Hold bool
	// Flushed says that the guest has just flushed its files.
	Flushed bool
	// Platform is that of the instance's VMM, which may be older than the host's. Zero is the host's.
	Platform Platform
}

// Branch is a snapshot in the making. Whoever has the VM captures it into the branch, and hands the result to Commit.
type Branch struct {
	draft   *Draft
	head    *Manifest
	options BranchOptions
}

// NewBranch reserves the name, and a place for the files. head is the id of the VM's last snapshot, or of the one that it started from.
func (c *Catalog) NewBranch(ctx context.Context, head string, options BranchOptions) (b *Branch, err error) {
	b = &Branch{options: options}
	billing := Charged
	if options.Hold {
		billing = Exempt
	}
	if b.draft, err = c.NewDraft(ctx, options.Naming, billing); err != nil {
		return nil, err
	}
	// Acquired anew, since compaction may have shortened its chain.
	if b.head, err = c.AcquireID(head); err != nil {
		b.draft.Close(ctx, nil)
		return nil, err
	}
	return b, nil
}

// CaptureOptions have a capture write its files into the branch.
func (b *Branch) CaptureOptions() vm.CaptureOptions {
	o := b.options
	return vm.CaptureOptions{State: b.draft.StatePath(), Dir: b.draft.LayerDir(), Full: o.Full, Hold: o.Hold, Flushed: o.Flushed, Lean: o.Checkpoint}
}

// Summary describes the branch while it is being written.
func (b *Branch) Summary() Summary {
	return Summary{Naming: b.draft.naming, CreatedAt: time.Now(), Dir: b.draft.Path("")}.SeenBy(b.draft.naming.Owner)
}

// Commit makes the snapshot, and returns it acquired.
func (b *Branch) Commit(ctx context.Context, capture *vm.Capture) (*Manifest, error) {
	c := b.draft.catalog
	chain, err := c.OpenChain(ctx, b.head)
	if err != nil {
		return nil, err
	}
	top, err := capture.Finish(ctx, chain)
	if err != nil {
		return nil, err
	}
	id, err := b.draft.AddLayer(ctx, top.Dir)
	if err != nil {
		return nil, err
	}
	manifest := c.ChildOf(b.head)
	if b.options.Full {
		manifest = b.head.rootCopy()
	}
	manifest.Layers, manifest.Env, manifest.Hypervisor = append(manifest.Layers, id), b.options.Env, cmp.Or(b.options.Platform, c.Platform())
	manifest.HostKernel, manifest.DiskSynced, manifest.Remakeable = host.KernelRelease(), capture.Synced, false
	manifest.Cost = &Cost{
		StoppedMicros: capture.Stopped.Microseconds(), Full: b.options.Full,
		StoredBytes: top.Bytes(),
	}
	return b.draft.Commit(ctx, manifest, b.options.Hold)
}

// Close discards a branch that was not committed. If failure is not nil, its tag stays listed with that.
func (b *Branch) Close(ctx context.Context, failure error) {
	b.draft.Close(ctx, failure)
	b.draft.catalog.Release(ctx, b.head.Ref())
}

// Alias gives an acquired snapshot a second tag. That is no descendant, and a build may replace it if it may replace the first.
func (c *Catalog) Alias(ctx context.Context, source *Manifest, naming Naming) error {
	d, err := c.NewDraft(ctx, naming, Charged)
	if err != nil {
		return err
	}
	defer d.Close(ctx, nil)
	if err := layer.Clone(d.StatePath(), c.statePath(source.ID)); err != nil {
		return err
	}
	manifest := c.ChildOf(source)
	manifest.Ancestors, manifest.Inputs, manifest.LastStep = source.Ancestors, source.Inputs, source.LastStep
	_, err = d.Publish(ctx, manifest)
	return err
}

// Name gives an acquired snapshot's content a tag. With full, the copy has a chain of its own.
func (c *Catalog) Name(ctx context.Context, source *Manifest, naming Naming, full bool) (Summary, error) {
	if err := label.CheckTag(naming.Tag); err != nil {
		return Summary{}, err
	}
	d, err := c.NewDraft(ctx, naming, Charged)
	if err != nil {
		return Summary{}, err
	}
	defer d.Close(ctx, nil)
	if err := layer.Clone(d.StatePath(), c.statePath(source.ID)); err != nil {
		return Summary{}, err
	}
	manifest := c.ChildOf(source)
	if full {
		chain, err := c.OpenChain(ctx, source)
		if err != nil {
			return Summary{}, err
		}
		id, err := d.addMerged(ctx, chain)
		if err != nil {
			return Summary{}, err
		}
		manifest = source.rootCopy()
		manifest.Layers = []string{id}
	}
	return d.Publish(ctx, manifest)
}
