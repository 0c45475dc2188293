package volume

import (
	"bytes"
	"context"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
)

// rig is a data directory with the volume "v", and no VM.
type rig struct {
	*Manager
	t *testing.T
}

func newRig(t *testing.T) *rig {
	dir := t.TempDir()
	records, err := store.Open(filepath.Join(dir, "store.db"))
	require.NoError(t, err)
	r := &rig{t: t}
	r.Manager, err = Open(Parts{DataDir: dir, Store: records, Limits: config.Limits{VolumeBytes: 4 << 20, VolumeOpenFiles: 4}})
	require.NoError(t, err)
	t.Cleanup(func() { r.Close(); records.Close() })
	_, err = r.Create(asAdmin(t), "v")
	require.NoError(t, err)
	return r
}

func (r *rig) restart() {
	r.Close()
	var err error
	r.Manager, err = Open(r.parts)
	require.NoError(r.t, err)
}

func (r *rig) files(work func(Files) error) error { return r.Use(asAdmin(r.t), "v", work) }

func (r *rig) write(name, content string) error {
	return r.files(func(f Files) error { return f.WriteFile(name, guest.KeepMode, strings.NewReader(content)) })
}

func (r *rig) read(name string) (string, error) {
	var content bytes.Buffer
	err := r.files(func(f Files) error { return f.ReadFile(name, &content) })
	return content.String(), err
}

func (r *rig) bytes() int64 {
	status, err := r.Get(asAdmin(r.t), "v")
	require.NoError(r.t, err)
	return status.Bytes
}

// caller makes a guest's calls.
type caller struct {
	*session
	t      *testing.T
	lastID uint64
}

func (r *rig) sandbox(id string, mount Mount) *caller {
	mount.Path = "/data"
	mounts, err := r.Resolve(asAdmin(r.t), tenant.Admin, []Mount{mount})
	require.NoError(r.t, err)
	r.Follow(Sandbox{ID: id, Mounts: mounts})
	return &caller{session: r.session(id), t: r.t}
}

func (c *caller) try(call *wire.VolumeCall) (*wire.VolumeAnswer, unix.Errno) {
	c.lastID++
	call.Id, call.Mount = c.lastID, c.Mounts[0].key()
	answer := c.answer(call)
	return answer, unix.Errno(answer.GetErrno())
}

func (c *caller) errno(call *wire.VolumeCall) unix.Errno {
	_, errno := c.try(call)
	return errno
}

func (c *caller) do(call *wire.VolumeCall) *wire.VolumeAnswer {
	c.t.Helper()
	answer, errno := c.try(call)
	require.Zero(c.t, errno, "%v: %v", call.GetOp(), errno)
	return answer
}

func named(op wire.VolumeOp, name string) *wire.VolumeCall {
	return &wire.VolumeCall{Op: op, Name: []byte(name), Mode: new(uint32(0o644))}
}

func (c *caller) node(name string) *wire.VolumeNode {
	attr := c.do(named(wire.VolumeOp_VOLUME_OP_LOOKUP, name)).GetAttr()
	return &wire.VolumeNode{Path: []byte(name), Inode: attr.GetInode(), Born: attr.GetBorn()}
}

// open returns what makes calls on the handle. It creates the file if need be.
func (c *caller) open(name string) func(op wire.VolumeOp, data string) *wire.VolumeCall {
	create := named(wire.VolumeOp_VOLUME_OP_CREATE, name)
	create.Handle, create.Access = c.lastID+1, unix.O_RDWR
	c.do(create)
	node := c.node(name)
	return func(op wire.VolumeOp, data string) *wire.VolumeCall {
		return &wire.VolumeCall{Op: op, Node: node, Handle: create.Handle, Access: unix.O_RDWR, Data: []byte(data)}
	}
}

func asAdmin(t testing.TB) context.Context { return tenant.As(t.Context(), tenant.Admin) }
