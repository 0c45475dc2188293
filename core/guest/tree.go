package guest

import (
	"context"
	"io"
	"path"
	"strings"

	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

// What one side of a diff or a merge may describe.
const maxTreeNames, maxTreeBytes = 500_000, 64 << 20

// Tree carries out the operations of a diff or a merge on one directory. Either of input and output may be nil.
type Tree func(ctx context.Context, op *wire.FileOp, input io.Reader, output io.Writer) error

// Tree returns a directory of the guest.
func (c files) Tree(dir Path) Tree {
	return func(ctx context.Context, op *wire.FileOp, input io.Reader, output io.Writer) error {
		return c.fileJob(ctx, dir, op, input, output)
	}
}

// Describe is for the operations whose output is entries. It returns them by name, and no name leaves the directory.
func (t Tree) Describe(ctx context.Context, op *wire.FileOp) (map[string]*wire.TreeEntry, error) {
	entries, room := map[string]*wire.TreeEntry{}, maxTreeBytes
	err := t(ctx, op, nil, decoding(func(entry *wire.TreeEntry) error {
		name := string(entry.GetName())
		if (name != "" && path.Clean("/"+name) != "/"+name) || name == "/" || strings.Contains(name, "\x00") || entry.GetSize() < 0 {
			return errBadRecord
		} else if room -= proto.Size(entry) + 1; room < 0 || len(entries) >= maxTreeNames {
			return errdefs.TooLarge.Errorf("the directory has over %d names or %d MiB of them: give a narrower path, or exclude some", maxTreeNames, maxTreeBytes>>20)
		}
		entries[name] = entry
		return nil
	}))
	return entries, err
}

// Freeze stops the guest's commands and code for good, and drops its volumes.
func (c *Client) Freeze(ctx context.Context) error {
	_, err := c.callPromptly(ctx, &wire.Request{Op: &wire.Request_Freeze{Freeze: &wire.Freeze{}}})
	return err
}
