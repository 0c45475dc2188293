package sandbox

import (
	"cmp"
	"context"

	"github.com/forkd/forkd/core/guest"
)

// Files runs a file operation on a path in a sandbox. The path is given the
// image's directory, and the image's user unless one is named.
func (m *Manager) Files(ctx context.Context, id, path, user string, operation func(*guest.Client, guest.Path) error) error {
	return m.visit(ctx, id, func(client *guest.Client, record Record) error {
		return operation(client, guest.Path{Name: path, Dir: record.Dir, User: cmp.Or(user, record.User)})
	})
}
