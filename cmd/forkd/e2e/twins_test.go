package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

// generators uses each generator once, so that all have a state for children to inherit.
const generators = `import concurrent.futures, ctypes, glob, os, random, shutil, ssl, tempfile, uuid
context, thread = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), concurrent.futures.ThreadPoolExecutor(1)
def client_hello():
    sent = ssl.MemoryBIO()
    try: context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname="a.test").do_handshake()
    except ssl.SSLWantReadError: return sent.read().hex()

# A second copy, as a wheel bundles it.
bundled = ctypes.CDLL(shutil.copy(glob.glob("/usr/lib/*/libcrypto.so.3")[0], "/run/bundled.so"))
def from_bundled(function):
    out = ctypes.create_string_buffer(16)
    assert function(out, 16) == 1
    return out.raw.hex()

own = random.Random(1)
os.register_at_fork(after_in_child=own.seed)

def draw():
    values = dict(
        thread=thread.submit(ssl.RAND_bytes, 16).result().hex(), hello=client_hello(), ssl=ssl.RAND_bytes(16).hex(),
        public=from_bundled(bundled.RAND_bytes), private=from_bundled(bundled.RAND_priv_bytes),
        tempfile=tempfile.mktemp(), uuid=uuid.uuid4(), hook=own.random(),
    )
    return " ".join(f"{name}={value}" for name, value in values.items())
draw()`

// draws are the NAME=VALUE words that sandboxes have drawn.
type draws map[string]bool

func (seen draws) add(t *testing.T, words string) {
	t.Helper()
	require.Contains(t, words, "=")
	for word := range strings.FieldsSeq(strings.Trim(words, "'")) {
		assert.False(t, seen[word], "drawn twice: %.60s", word)
		seen[word] = true
	}
}

func TestForksAreNoTwins(t *testing.T) {
	parent, seen := shared.one(t), draws{}
	parent.eval(t, generators)
	children := parent.fork(t, 2)
	for _, b := range append(children, parent) {
		seen.add(t, b.eval(t, "draw()"))
	}

	t.Run("reseed false keeps only random and numpy", func(t *testing.T) {
		sandboxes, err := shared.Fork(within(t), children[0].ID, api.ChildOptions{Reseed: new(false)})
		kept := shared.own(t, sandboxes, err)[0]
		const seeded = "random.random(), np.random.rand()"
		require.Equal(t, children[0].eval(t, seeded), kept.eval(t, seeded))
		seen.add(t, children[0].eval(t, "draw()"))
		seen.add(t, kept.eval(t, "draw()"))
	})
	t.Run("a rollback repeats nothing", func(t *testing.T) {
		tag := parent.branch(t)
		seen.add(t, parent.eval(t, "draw()"))
		require.NoError(t, failure(shared.Rollback(within(t), parent.ID, tag)))
		seen.add(t, parent.eval(t, "draw()"))
	})
}

func TestRunningCodeAndProcessesAreNoTwins(t *testing.T) {
	parent, seen := shared.spawnFrom(t, "python", api.ChildOptions{SelfForkLimit: new(1)})[0], draws{}
	parent.eval(t, `import multiprocessing, os, random, ssl, subprocess, threading
def draw(who): return f"{who}-ssl={ssl.RAND_bytes(16).hex()} {who}-random={random.random()} "
pool = multiprocessing.get_context("fork").Pool(1)
server = subprocess.Popen(["python3", "-uSc", "import _ssl\nwhile input(): print('server=' + _ssl.RAND_bytes(16).hex())"], stdin=-1, stdout=-1, bufsize=0)
def draw_all():
    server.stdin.write(b"next\n")
    return draw("main") + pool.apply(draw, ["worker"]) + server.stdout.readline().decode().strip()
draw_all()

lock, calls = threading.Lock(), []
os.register_at_fork(after_in_child=lambda: calls.append("plain"))
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lambda: (calls.append("paired"), lock.release()))`)
	seen.add(t, parent.eval(t, `with lock:
    index = forkd.fork()
    drawn = draw_all()
drawn`))
	sandboxes, err := shared.Sandboxes(within(t))
	require.NoError(t, err)
	var children []box
	for _, sandbox := range sandboxes {
		if sandbox.SelfForkIndex == 1 {
			children = append(children, box{sandbox, shared})
		}
	}
	require.Len(t, children, 1)
	seen.add(t, children[0].eval(t, "drawn"))
	// The standard library's own hooks would have written off the pool's threads.
	const state = "calls, lock.locked(), pool._worker_handler.is_alive()"
	require.Equal(t, "(['plain', 'paired'], False, True)", children[0].eval(t, state))
	require.Equal(t, "([], False, True)", parent.eval(t, state))
}

func TestPooledChildrenAreNoTwins(t *testing.T) {
	testenv.SlowInLab(t)
	d, seen := newDaemon(t), draws{}
	parent := d.one(t)
	parent.eval(t, generators)
	tag := parent.branch(t)
	d.withPool(t, tag, 2)
	for _, child := range d.spawnFrom(t, tag, api.ChildOptions{N: new(2)}) {
		require.True(t, child.Pooled)
		seen.add(t, child.eval(t, "draw()"))
	}
}
