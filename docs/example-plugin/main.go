// Command example-plugin is a third-party memory backend of forkd, named ramcopy.
// It copies each snapshot's memory once to a directory of the user's choice, such
// as a tmpfs, and children map that copy. docs/plugins.md says how to install it.
package main

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
)

func main() { memory.Kind.Serve(newBackend) }

// backend keeps its state in the directory, so a restart loses nothing: copies/
// has a file for each view, and instances/ a hard link to one for each instance.
type backend struct {
	memory.UnimplementedMemoryServer
	dir string
	mu  sync.Mutex
}

func newBackend(env plugin.Env) memory.MemoryServer { return &backend{dir: env.Settings["dir"]} }

func (b *backend) copies() string { return filepath.Join(b.dir, "copies") }

func (b *backend) instances() string { return filepath.Join(b.dir, "instances") }

func (b *backend) Probe(context.Context, *memory.ProbeRequest) (*memory.Info, error) {
	if !filepath.IsAbs(b.dir) {
		return nil, errdefs.Invalid.Errorf("add memory.ramcopy.dir=DIR to plugin_settings, with an absolute path")
	}
	if err := errors.Join(os.MkdirAll(b.copies(), 0o700), os.MkdirAll(b.instances(), 0o700)); err != nil {
		return nil, err
	}
	return &memory.Info{SourceKind: memory.SourceKind_SOURCE_KIND_FILE}, nil
}

func (b *backend) Prepare(_ context.Context, request *memory.PrepareRequest) (*memory.Source, error) {
	// Serve has checked the request's own id. Any other that becomes a file name is ours to check.
	name := cmp.Or(request.GetView().GetName(), request.GetId())
	if err := plugin.CheckID(name); err != nil {
		return nil, err
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	shared, own := filepath.Join(b.copies(), name), filepath.Join(b.instances(), request.GetId())
	err := os.Link(shared, own)
	if errors.Is(err, os.ErrNotExist) {
		if err = b.makeCopy(shared, request.GetView()); err == nil {
			err = os.Link(shared, own)
		}
	}
	if err != nil && !errors.Is(err, os.ErrExist) { // a repeated call finds its link
		return nil, err
	}
	return &memory.Source{Kind: memory.SourceKind_SOURCE_KIND_FILE, Path: own}, nil
}

func (b *backend) makeCopy(path string, view *memory.View) error {
	pieces := memory.DecodePieces(view.GetPieces())
	for _, piece := range pieces {
		if info, err := os.Stat(piece.Path); err != nil {
			return errdefs.NotFound.Errorf("the snapshot's memory is missing: %w", err)
		} else if info.Size() < piece.End() {
			return errdefs.Invalid.Errorf("%s ends before byte %d", piece.Path, piece.End())
		}
	}
	b.dropUnusedCopies()
	// Under another name until it is whole, in case the plugin is killed halfway.
	partial := filepath.Join(b.dir, "partial")
	if err := layer.Create(partial, view.GetSize(), func(file *os.File) error { return layer.CopyPieces(file, pieces) }); err != nil {
		return err
	}
	return os.Rename(partial, path)
}

// dropUnusedCopies makes room for a new copy. One that no instance uses has a single link.
func (b *backend) dropUnusedCopies() {
	names, _ := plugin.IDsIn(b.copies())
	for _, name := range names {
		path := filepath.Join(b.copies(), name)
		if info, err := os.Stat(path); err == nil && info.Sys().(*syscall.Stat_t).Nlink == 1 {
			_ = os.Remove(path)
		}
	}
}

func (b *backend) Release(_ context.Context, instance *memory.Instance) (*memory.Released, error) {
	if err := os.Remove(filepath.Join(b.instances(), instance.GetId())); err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	return &memory.Released{}, nil
}

func (b *backend) List(context.Context, *memory.ListRequest) (*memory.Instances, error) {
	ids, err := plugin.IDsIn(b.instances())
	return &memory.Instances{Ids: ids}, err
}
