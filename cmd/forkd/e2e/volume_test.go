package e2e

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
)

// newVolume returns its mount at /data. Make it before its sandboxes, so that it is deleted after them.
func (d *daemon) newVolume(t testing.TB) api.Mount {
	t.Helper()
	volume, err := d.CreateVolume(within(t), ident.New("v"))
	require.NoError(t, err)
	if d == shared {
		t.Cleanup(func() { require.NoError(t, d.DeleteVolume(context.Background(), volume.Name)) })
	}
	return api.Mount{Name: volume.Name, Path: "/data"}
}

func (d *daemon) mounting(t testing.TB, n int, mounts ...api.Mount) []box {
	t.Helper()
	return d.spawnFrom(t, "python", api.ChildOptions{N: &n, Volumes: mounts})
}

func (d *daemon) volumeText(t testing.TB, mount api.Mount, path string) string {
	t.Helper()
	file, err := d.VolumeFiles(mount.Name).Open(within(t), path)
	require.NoError(t, err)
	defer file.Close()
	content, err := io.ReadAll(file)
	require.NoError(t, err)
	return string(content)
}

func (b box) fails(t testing.TB, script, message string) {
	t.Helper()
	result := b.try(t, script)
	assert.NotZero(t, result.ExitCode, script)
	assert.Contains(t, result.Stderr, message, script)
}

func TestVolumeCommandsNeedNoVM(t *testing.T) {
	testenv.NotInLab(t)
	local := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(local, "a.txt"), []byte("text"), 0o755))
	assert.Equal(t, "first", shared.ok(t, "volume", "create", "first"))
	shared.ok(t, "volume", "cp", local+"/.", "first:/in")
	shared.ok(t, "volume", "clone", "first", "second")
	shared.ok(t, "volume", "rm", "first:/in")
	assert.Equal(t, "[]", shared.ok(t, "volume", "ls", "first", "--json"))
	assert.Regexp(t, `a.txt +file +-rwxr-xr-x +4`, shared.ok(t, "volume", "ls", "second:in"))
	assert.Equal(t, "text", shared.ok(t, "volume", "cp", "second:in/a.txt", "-"))
	assert.Regexp(t, `first .*\nsecond `, shared.ok(t, "volume", "ls"))
	assert.Contains(t, shared.forkd("volume", "create", "first").stderr, "exists already")
	assert.Contains(t, shared.forkd("run", "-v", "first", "--", "true").stderr, "is not like data:/data")

	for message, mounts := range map[string][]api.Mount{
		"volume third not found": {{Name: "third", Path: "/data"}},
		"is not absolute":        {{Name: "first", Path: "data"}},
		"cannot be mounted on":   {{Name: "first", Path: "/"}},
		"overlap":                {{Name: "first", Path: "/a"}, {Name: "second", Path: "/a/b"}},
		"either a name or":       {{Path: "/data"}},
		"path of a directory":    {{HostPath: filepath.Join(local, "a.txt"), Path: "/data"}},
		"forkd's data directory": {{HostPath: scratch, Path: "/data"}},
	} {
		_, err := shared.Spawn(within(t), api.SpawnRequest{SnapshotTag: "python", ChildOptions: api.ChildOptions{Volumes: mounts}})
		assert.ErrorContains(t, err, message)
	}
	shared.ok(t, "volume", "rm", "first", "second")
	_, err := shared.Volume(within(t), "first")
	assert.ErrorIs(t, err, errdefs.NotFound)
}

func TestVolumeIsSharedWithAFork(t *testing.T) {
	testenv.SlowInLab(t)
	mount := shared.newVolume(t)
	source := shared.mounting(t, 1, mount)[0]
	source.eval(t, `import fcntl, os
log = open('/data/log', 'ab', buffering=0); log.write(b'before\n')
held = open('/data/lock', 'wb', buffering=0); fcntl.flock(held, fcntl.LOCK_EX)`)
	child := source.fork(t, 1)[0]
	assert.Equal(t, []api.Mount{mount}, child.Volumes)

	child.eval(t, `log.write(b'child\n')`)
	source.eval(t, `log.write(b'source\n')`)
	assert.Equal(t, "before\nchild\nsource", child.sh(t, "cat /data/log"))
	assert.Equal(t, "before\nchild\nsource\n", shared.volumeText(t, mount, "log"))

	// The lock stays with the source, and the child cannot write as if it had it.
	assert.Contains(t, text(child.tryEval(t, "fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)").Error), "BlockingIOError")
	assert.Contains(t, text(child.tryEval(t, "held.write(b'x')").Error), "Input/output error")
	source.eval(t, "held.write(b'1'); fcntl.flock(held, fcntl.LOCK_UN); os.rename('/data/log', '/data/old')")
	child.eval(t, "fcntl.flock(held, fcntl.LOCK_EX); held.write(b'2')")
	assert.Equal(t, "False", child.eval(t, "os.path.exists('/data/log')"))
	assert.ErrorIs(t, shared.DeleteVolume(within(t), mount.Name), errdefs.Conflict)
}

// appender writes numbered records of many sizes, each in one call, until /data/stop exists.
const appender = `import os, socket, threading
def append():
    global written
    name, file = socket.gethostname(), os.open('/data/log', os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    while not os.path.exists('/data/stop'):
        for _ in range(4):
            os.write(file, f'{name} {written} {name[-1] * (written * 997 % 9000)}.\n'.encode())
            written += 1
        threading.Event().wait(PAUSE)
    ended.append(True)
written, ended = 0, []
appending = threading.Thread(target=append); appending.start()`

func startAppending(t *testing.T, writers []box, pause float64) {
	for _, writer := range writers {
		writer.eval(t, strings.Replace(appender, "PAUSE", fmt.Sprint(pause), 1))
	}
}

// checkAppends stops the writers, and requires each one's records whole, once and in order.
func checkAppends(t *testing.T, mount api.Mount, writers []box) {
	d := writers[0].daemon
	require.NoError(t, d.VolumeFiles(mount.Name).Write(within(t), "stop", 0, strings.NewReader("")))
	counts, found := map[string]string{}, map[string]int{}
	for _, writer := range writers {
		counts[writer.ID] = writer.eval(t, "appending.join(); assert ended; written")
	}
	for line := range strings.Lines(d.volumeText(t, mount, "log")) {
		name, _, _ := strings.Cut(line, " ")
		require.Contains(t, counts, name)
		require.Equal(t, fmt.Sprintf("%s %d %s.\n", name, found[name], strings.Repeat(name[len(name)-1:], found[name]*997%9000)), line)
		found[name]++
	}
	for name, count := range counts {
		assert.Equal(t, count, fmt.Sprint(found[name]))
		assert.Positive(t, found[name])
	}
	t.Log("records:", found)
}

func TestSandboxesAppendToAVolumeWhileOthersFork(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	mount := shared.newVolume(t)
	boxes := shared.mounting(t, 2+rounds(8), mount)
	forkers, writers := boxes[:2], boxes[2:]
	startAppending(t, writers, 0.1)
	for i, forker := range forkers {
		forker.eval(t, "reading = open('/data/log', 'rb'); own = open('/data/forks', 'ab', buffering=0)")
		child := forker.fork(t, 1)[0]
		for _, each := range []box{child, forker} {
			assert.Equal(t, "b'sb-'", each.eval(t, fmt.Sprintf("own.write(b'%d'); reading.read(3)", i)))
		}
		writers[i].branch(t) // with calls of its own in flight
	}
	checkAppends(t, mount, writers)
	assert.Equal(t, "0011", shared.volumeText(t, mount, "forks"))
}

func TestVolumeOutlastsPausesAndDaemons(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d := newDaemon(t)
	mount := d.newVolume(t)
	boxes := d.mounting(t, 3, mount)
	writers, holder := boxes[:2], boxes[2]
	holder.eval(t, "import fcntl; held = open('/data/lock', 'w'); fcntl.lockf(held, fcntl.LOCK_EX)")
	const tryLock = "import fcntl\nwith open('/data/lock', 'w') as other: fcntl.lockf(other, fcntl.LOCK_EX | fcntl.LOCK_NB)"
	startAppending(t, writers, 0)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		require.Empty(t, writers[0].branchWith(t, api.BranchRequest{}).Warning, "a busy volume does not hold up the flush")
		require.Empty(t, writers[1].do(t, d.Pause).Warning)
		writers[1].do(t, d.Resume)
		holder.do(t, d.Pause)
		d.signal(t, signal)
		require.NoError(t, d.serve())
		assert.Contains(t, text(writers[0].tryEval(t, tryLock).Error), "BlockingIOError")
		holder.eval(t, "held.write('x'); held.flush()")
	}
	checkAppends(t, mount, writers)
	holder.kill(t)
	writers[0].eval(t, tryLock)
}

func TestVolumeAccessComesFromTheRecord(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	mount, other := shared.newVolume(t), shared.newVolume(t)
	source := shared.mounting(t, 1, mount)[0]
	unmounted := shared.one(t).branch(t)
	source.eval(t, "kept = open('/data/a', 'w+b', buffering=0); kept.write(b'first')")
	tag := source.branch(t)

	for _, mounts := range [][]api.Mount{nil, {other}} {
		child := shared.spawnFrom(t, tag, api.ChildOptions{Volumes: mounts})[0]
		assert.Empty(t, child.sh(t, "ls /data"))
		assert.Contains(t, text(child.tryEval(t, "kept.write(b'x')").Error), "OSError")
	}
	readOnly := mount
	readOnly.ReadOnly = true
	children, err := shared.Fork(within(t), source.ID, api.ChildOptions{Volumes: []api.Mount{readOnly}})
	reader := shared.own(t, children, err)[0]
	assert.Contains(t, text(reader.tryEval(t, "kept.write(b'x')").Error), "Read-only")
	reader.fails(t, "mount -o remount,bind,rw /data; touch /data/b", "Read-only")
	assert.Equal(t, "first", reader.sh(t, "cat /data/a"))

	// A rewind keeps the mount and the files, and ends the locks.
	for i, rewind := range []func(context.Context, string) (api.Sandbox, error){
		func(ctx context.Context, id string) (api.Sandbox, error) { return shared.Rollback(ctx, id, tag) },
		func(ctx context.Context, id string) (api.Sandbox, error) { return shared.Rollback(ctx, id, unmounted) },
		shared.Restart,
	} {
		source.eval(t, fmt.Sprintf("import fcntl; held = open('/data/b', 'w'); held.write('%d'); held.flush(); fcntl.flock(held, fcntl.LOCK_EX)", i))
		assert.Equal(t, 1, reader.try(t, "flock -n /data/b true").ExitCode)
		source.do(t, rewind)
		assert.Equal(t, fmt.Sprint(i), source.sh(t, "flock -n /data/b cat /data/b"))
	}

	source.sh(t, "kill -9 $(grep -l forkd-volumes /proc/*/comm | cut -d/ -f3); until cat /data/a; do sleep 0.2; done")
}

func TestVolumeReachesNothingOutsideIt(t *testing.T) {
	testenv.SlowInLab(t)
	outside := t.TempDir()
	directory := filepath.Join(outside, "shared")
	require.NoError(t, os.Mkdir(directory, 0o755))
	require.NoError(t, os.WriteFile(filepath.Join(outside, "secret"), []byte("host"), 0o644))
	require.NoError(t, os.Symlink("../secret", filepath.Join(directory, "planted")))
	guest := shared.mounting(t, 1, api.Mount{HostPath: directory, Path: "/data"})[0]

	assert.Equal(t, "['guest', 'guest', 'guest', '../secret']", guest.eval(t, `import os
open('/secret', 'w').write('guest')
os.symlink('../secret', '/data/up'); os.symlink('`+outside+`/secret', '/data/absolute')
os.close(os.open('/data/program', os.O_CREAT, 0o6755)); os.chmod('/data/program', 0o6755)
[open('/data/' + name).read() for name in ('up', 'planted', '../secret')] + [os.readlink('/data/up')]`))
	assert.Contains(t, text(guest.tryEval(t, "open('/data/absolute', 'w')").Error), "FileNotFoundError")
	assert.Contains(t, text(guest.tryEval(t, "os.mknod('/data/null', 0o20666, os.makedev(1, 3))").Error), "PermissionError")
	for _, link := range []string{"up", "absolute"} {
		_, err := os.ReadFile(filepath.Join(directory, link))
		assert.ErrorIs(t, err, syscall.ENOTDIR, "the host cannot follow it either")
	}
	program, err := os.Stat(filepath.Join(directory, "program"))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o755), program.Mode())
}

func TestOrdinaryToolsWorkOnAVolume(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	mount := shared.newVolume(t)
	boxes := shared.mounting(t, 2, mount)
	first, second := boxes[0], boxes[1]
	first.sh(t, `mkdir -p /srv/app/deep/er; cd /srv/app; for i in $(seq `+fmt.Sprint(rounds(30))+`); do seq $i >deep/file-$i; done
head -c 3M /dev/urandom >blob; cp /bin/echo tool; ln tool hard; ln -s ../../blob deep/er/link
git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm one
git clone -q --template= /srv/app /data/clone
mkdir /data/copy; tar c --exclude .git . | tar x -C /data/copy`)
	sums := "; find . -name .git -prune -o ! -type d -print | sort | xargs sha256sum"
	assert.Equal(t, first.sh(t, "cd /srv/app"+sums), second.sh(t, "mkdir /srv/back; tar c -C /data/copy . | tar x -C /srv/back; cd /srv/back"+sums))
	assert.Empty(t, second.execWith(t, api.ExecRequest{User: "user", Args: shell("cd /data/clone && git fsck && git status -s || echo failed")}).Stdout)

	// The agent itself starts a program, and moves files, through the mount that it serves.
	assert.Equal(t, "ran\n", second.execWith(t, api.ExecRequest{Args: []string{"./tool", "ran"}, Cwd: "/data/copy"}).Stdout)
	assert.Contains(t, second.execWith(t, api.ExecRequest{Args: []string{"/data/copy/blob"}}).Stderr, "permission denied")
	require.NoError(t, shared.Files(second.ID, "").Write(within(t), "/data/sent", 0, strings.NewReader("sent")))
	assert.Equal(t, "sent", first.sh(t, "cat /data/sent; rm -r /data/clone /data/copy"))

	count := `import os, sqlite3
db = sqlite3.connect('/data/db', timeout=200, isolation_level=None); db.execute('create table if not exists t(n)')
for i in range(10):
    db.execute('begin immediate'); db.execute('insert into t select count(*) from t'); db.execute('commit')
for i in range(` + fmt.Sprint(soakOr(40, 15)) + `):
    with open(f'/data/{os.uname().nodename}', 'w') as draft: draft.write('whole')
    os.rename(draft.name, '/data/current')
    assert open('/data/current').read() == 'whole'`
	ended := first.start(t, "python3 - <<'END'\n"+count+"\nEND")
	second.eval(t, count)
	assert.Empty(t, (<-ended).Stderr)
	assert.Equal(t, "(20, 19)", second.eval(t, "db.execute('select count(distinct n), max(n) from t').fetchone()"))

	// A page that was changed before a fork is written once, by the source.
	first.eval(t, "import mmap; file = open('/data/sent', 'r+b'); mapped = mmap.mmap(file.fileno(), 0); mapped[:] = b'page'")
	child := first.fork(t, 1)[0]
	assert.Equal(t, "page", second.sh(t, "cat /data/sent; printf next >/data/sent"))
	child.eval(t, "mapped.close(); file.close()")
	assert.Equal(t, "next", shared.volumeText(t, mount, "sent"))
}
