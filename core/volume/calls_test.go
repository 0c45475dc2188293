package volume

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	opAppend = wire.VolumeOp_VOLUME_OP_APPEND
	opClose  = wire.VolumeOp_VOLUME_OP_CLOSE
	opLookup = wire.VolumeOp_VOLUME_OP_LOOKUP
	opOpen   = wire.VolumeOp_VOLUME_OP_OPEN
	opRename = wire.VolumeOp_VOLUME_OP_RENAME
	opUnlink = wire.VolumeOp_VOLUME_OP_UNLINK
)

// These are calls that no kernel would make.
func TestMalformedCallsReachNothingOutside(t *testing.T) {
	outside := t.TempDir()
	directory := filepath.Join(outside, "shared")
	require.NoError(t, os.Mkdir(directory, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(outside, "secret"), []byte("host"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(directory, "setuid"), nil, 0o755))
	require.NoError(t, unix.Chmod(filepath.Join(directory, "setuid"), 0o4755))
	require.NoError(t, unix.Mkfifo(filepath.Join(directory, "pipe"), 0o600))
	require.NoError(t, os.Symlink("..", filepath.Join(directory, "up")))
	require.NoError(t, os.Symlink("../secret", filepath.Join(directory, "link")))
	c := newRig(t).sandbox("a", Mount{HostPath: directory})
	var parent unix.Statx_t
	require.NoError(t, unix.Statx(unix.AT_FDCWD, outside, 0, unix.STATX_INO|unix.STATX_BTIME, &parent))

	for _, name := range []string{"..", "../secret", "up/secret", "", "."} {
		assert.Equal(t, unix.EINVAL, c.errno(named(opLookup, name)), name)
	}
	for _, path := range []string{"..", "up", "up/", "up/.", outside} {
		call := named(opLookup, "secret")
		call.Node = &wire.VolumeNode{Path: []byte(path), Inode: parent.Ino, Born: parent.Btime.Sec*1e9 + int64(parent.Btime.Nsec)}
		assert.NotZero(t, c.errno(call), path)
	}
	for _, name := range []string{"link", "pipe"} {
		assert.NotZero(t, c.errno(&wire.VolumeCall{Op: opOpen, Handle: 1, Node: c.node(name)}), name)
		assert.NotZero(t, c.errno(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_CHANGE, Node: c.node(name), Mode: new(uint32(0o777))}), name)
		assert.NotZero(t, c.errno(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_CHANGE, Node: c.node(name), Size: new(int64(0))}), name)
		assert.NotZero(t, c.errno(named(wire.VolumeOp_VOLUME_OP_CREATE, name)), name)
	}
	assert.Equal(t, unix.EINVAL, c.errno(&wire.VolumeCall{Op: opRename, Name: []byte("link"), OtherName: []byte("b"), Flags: unix.RENAME_WHITEOUT}))
	assert.Equal(t, unix.EPERM, c.errno(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_LINK, Name: []byte("b"), Other: c.node("setuid")}))
	file := c.open("setuid")
	written, err := os.Stat(filepath.Join(directory, "setuid"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o755), written.Mode())
	huge := file(wire.VolumeOp_VOLUME_OP_READ, "")
	huge.Size = new(int64(1 << 40))
	assert.Equal(t, unix.EINVAL, c.errno(huge))
	assert.EqualValues(t, unix.ESTALE, c.answer(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_STAT, Mount: 1}).GetErrno())
	for id := range uint64(3) {
		c.do(&wire.VolumeCall{Op: opOpen, Handle: 1000 + id, Node: c.node("setuid")})
	}
	assert.Equal(t, unix.ENFILE, c.errno(&wire.VolumeCall{Op: opOpen, Handle: 2000, Node: c.node("setuid")}))
}

func TestReadOnlyMountChangesNothing(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.write("file", "text"))
	c := r.sandbox("a", Mount{Name: "v", ReadOnly: true})
	node, before := c.node("file"), r.bytes()
	for op := range wire.VolumeOp_name {
		for _, target := range []*wire.VolumeNode{nil, node} {
			for _, name := range []string{"file", "new"} {
				c.try(&wire.VolumeCall{
					Op: wire.VolumeOp(op), Node: target, Name: []byte(name), Other: node, OtherName: []byte("new"),
					Handle: 1, Access: unix.O_RDWR, Flags: unix.O_TRUNC, Size: new(int64(1)), Data: []byte("x"),
				})
			}
		}
	}
	content, _ := r.read("file")
	assert.Equal(t, "text", content)
	assert.Equal(t, before, r.bytes())
}

func TestCountFollowsEveryChange(t *testing.T) {
	r := newRig(t)
	c := r.sandbox("a", Mount{Name: "v"})
	megabyte := strings.Repeat("x", 1<<20)
	kept, deleted := c.open("kept"), c.open("deleted")
	c.do(kept(opAppend, megabyte))
	c.do(&wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_LINK, Name: []byte("hard"), Other: c.node("kept")})
	c.do(named(wire.VolumeOp_VOLUME_OP_MKDIR, "directory"))
	require.NoError(t, r.write("replaced", megabyte))
	c.do(&wire.VolumeCall{Op: opRename, Name: []byte("kept"), OtherName: []byte("replaced")})

	// A file counts while it is open, and so does a hole.
	c.do(named(opUnlink, "deleted"))
	c.do(deleted(opAppend, megabyte+megabyte))
	assert.Equal(t, unix.ENOSPC, c.errno(kept(opAppend, megabyte)))
	for _, offset := range []int64{5 << 20, 1<<63 - 2} {
		far := kept(wire.VolumeOp_VOLUME_OP_WRITE, "x")
		far.Offset = offset
		assert.Equal(t, unix.ENOSPC, c.errno(far))
	}
	c.do(deleted(opClose, ""))
	c.do(kept(opAppend, megabyte))

	assert.EqualValues(t, 2<<20+4*entryCost, r.bytes())
	r.restart()
	assert.EqualValues(t, 2<<20+4*entryCost, r.bytes())
}

func TestFileThatWasJustLookedUpOpensAfterItIsReplaced(t *testing.T) {
	r := newRig(t)
	c := r.sandbox("a", Mount{Name: "v"})
	require.NoError(t, r.write("file", "old"))
	node := c.node("file")
	require.NoError(t, r.write("file", "new"))
	read := &wire.VolumeCall{Op: wire.VolumeOp_VOLUME_OP_READ, Node: node, Handle: 1, Size: new(int64(9))}
	assert.Equal(t, "old", string(c.do(read).GetData()))
	c.do(&wire.VolumeCall{Op: opClose, Handle: 1})
	assert.EqualValues(t, 3*entryCost, r.bytes())
	c.grants[read.Mount].sighted.forget()
	assert.Equal(t, unix.ESTALE, c.errno(read))
}

func TestLocksOfRanges(t *testing.T) {
	r := newRig(t)
	a, b := r.sandbox("a", Mount{Name: "v"}), r.sandbox("b", Mount{Name: "v"})
	files := map[*caller]func(wire.VolumeOp, string) *wire.VolumeCall{a: a.open("file"), b: b.open("file")}
	lock := func(c *caller, kind uint32, start, end uint64) unix.Errno {
		call := files[c](wire.VolumeOp_VOLUME_OP_LOCK, "")
		call.Lock = &wire.VolumeLock{Type: kind, Start: start, End: end, Owner: 7}
		return c.errno(call)
	}
	assert.Zero(t, lock(a, unix.F_WRLCK, 0, 99))
	assert.Zero(t, lock(a, unix.F_UNLCK, 10, 19))
	assert.Zero(t, lock(a, unix.F_RDLCK, 50, 59))
	assert.Zero(t, lock(b, unix.F_WRLCK, 10, 19))
	assert.Zero(t, lock(b, unix.F_RDLCK, 50, 59))
	assert.Equal(t, unix.EAGAIN, lock(b, unix.F_RDLCK, 9, 10))
	assert.Equal(t, unix.EAGAIN, lock(b, unix.F_RDLCK, 59, 60))
	assert.Equal(t, unix.EAGAIN, lock(b, unix.F_WRLCK, 55, 55))
	a.do(files[a](opClose, ""))
	assert.Zero(t, lock(b, unix.F_WRLCK, 0, 99))
}

func TestOneSandboxAtATimeLocksAWALIndex(t *testing.T) {
	r := newRig(t)
	a, b := r.sandbox("a", Mount{Name: "v"}), r.sandbox("b", Mount{Name: "v"})
	files := map[*caller]func(wire.VolumeOp, string) *wire.VolumeCall{a: a.open("db-shm"), b: b.open("db-shm")}
	share := func(c *caller, owner uint64) unix.Errno {
		call := files[c](wire.VolumeOp_VOLUME_OP_LOCK, "")
		call.Lock = &wire.VolumeLock{Type: unix.F_RDLCK, Start: 128, End: 128, Owner: owner}
		return c.errno(call)
	}
	assert.Zero(t, share(a, 1))
	assert.Zero(t, share(a, 2))
	assert.Equal(t, unix.EAGAIN, share(b, 1))
	a.do(files[a](opClose, ""))
	assert.Zero(t, share(b, 1))
}

func TestNextDaemonNeitherLosesNorRepeatsAnAppend(t *testing.T) {
	for landed, want := range map[string][]*wire.VolumeAnswer{"": nil, "rec": nil, "record": {{Id: 9}}} {
		r := newRig(t)
		require.NoError(t, r.write("log", "old "+landed))
		c := r.sandbox("a", Mount{Name: "v"})
		c.journal.Begun = &begun{Call: 9, Mount: c.Mounts[0].key(), Node: c.node("log"), From: 4, To: 10}
		c.note()
		r.restart()
		answers := r.sandbox("a", Mount{Name: "v"}).answers
		content, _ := r.read("log")
		if require.Len(t, answers, len(want)); want == nil {
			assert.Equal(t, "old ", content)
		} else {
			assert.Equal(t, "old record", content)
			assert.Equal(t, want[0].String(), answers[0].String())
		}
	}
}
