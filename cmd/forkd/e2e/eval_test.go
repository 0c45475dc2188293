package e2e

import (
	"encoding/base64"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
)

func TestEval(t *testing.T) {
	child := shared.one(t)

	t.Run("the interpreter is warm", func(t *testing.T) {
		pong, err := shared.Ping(within(t), child.ID)
		require.NoError(t, err)
		require.True(t, pong.Pong && pong.WarmupReady)
		require.Equal(t, "'"+pong.NumpyVersion+"'", child.eval(t, "numpy.__version__"))
	})
	t.Run("statements keep their variables, and a final expression is the result", func(t *testing.T) {
		require.Nil(t, child.tryEval(t, "kept = 6").Result)
		require.Equal(t, "42", child.eval(t, "def times(n):\r\n    return kept * n\r\ntimes(7)\r\n"))
		require.Nil(t, child.tryEval(t, "None").Result)
		require.Nil(t, child.tryEval(t, "").Result)
		require.Equal(t, "'é日'", child.eval(t, "'é日'"))
		require.Equal(t, new(""), child.tryEval(t, "type('Blank', (), {'__repr__': lambda _: ''})()").Result)
		require.Len(t, child.eval(t, "'x' * 10**6"), 1_000_002)
	})
	t.Run("output is kept, a subprocess's too", func(t *testing.T) {
		result := child.tryEval(t, "import os, sys; print('a'); os.system('echo b'); print('c', end=''); sys.stderr.write('d')")
		require.Equal(t, []string{"a\nb\nc", "d", "1"}, []string{result.Stdout, result.Stderr, text(result.Result)})
	})
	t.Run("an exception shows the user's code alone", func(t *testing.T) {
		result := child.tryEval(t, "print('before')\n1 / 0")
		require.Equal(t, []any{"ZeroDivisionError: division by zero", "before\n", 1}, []any{text(result.Error), result.Stdout, result.ExitCode})
		require.Nil(t, result.Result)
		require.Contains(t, text(result.Traceback), "1 / 0")
		require.NotContains(t, text(result.Traceback), "interpreter.py")
		require.True(t, strings.HasPrefix(text(child.tryEval(t, "def (").Error), "SyntaxError"))
		require.Equal(t, "SystemExit: 3", text(child.tryEval(t, "raise SystemExit(3)").Error))
		require.True(t, strings.HasPrefix(text(child.tryEval(t, "input()").Error), "EOFError"))
	})
	t.Run("a timeout interrupts, and keeps variables and output", func(t *testing.T) {
		result := child.evalFor(t, 2, "print('looping')\nwhile True: pass")
		require.Equal(t, []any{true, "looping\n"}, []any{result.TimedOut, result.Stdout})
		require.Contains(t, text(result.Error), "TimeoutError")
		require.Equal(t, "6", child.eval(t, "kept"))
	})
	t.Run("await works at the top level, on a loop that lasts", func(t *testing.T) {
		require.Equal(t, "1", child.eval(t, `import asyncio
async def double(queue):
    while True:
        os.mkdir(f'/run/{2 * await queue.get()}')
queue = await asyncio.sleep(0, asyncio.Queue())
await asyncio.sleep(0, 1)`))
		child.eval(t, "task = asyncio.create_task(double(queue))")
		require.Equal(t, "2", child.eval(t, "asyncio.run(asyncio.sleep(0, 2))"))
		require.Equal(t, "7", child.eval(t, "await asyncio.sleep(0, 3) + asyncio.run(asyncio.sleep(0, 4))"))
		stuck := child.evalFor(t, 1, "try:\n    await asyncio.Event().wait()\nfinally:\n    cleaned = True")
		require.True(t, stuck.TimedOut)
		require.Contains(t, text(stuck.Traceback), "await asyncio.Event().wait()")
		require.Equal(t, "(True, False)", child.eval(t, "cleaned, task.done()"))
		child.eval(t, "asyncio.get_event_loop().call_later(0.2, queue.put_nowait, 21)")
		eventually(t, "the task has run between calls", func() bool { return slices.Contains(child.filesAs("").names(t, "/run"), "42") })
	})
	t.Run("chained, grouped and awaited exceptions show the user's code alone", func(t *testing.T) {
		trace := text(child.tryEval(t, `async def inner():
    raise KeyError('first')
async def outer():
    async with asyncio.TaskGroup() as group:
        group.create_task(inner())
try:
    asyncio.run(outer())
except Exception as error:
    await asyncio.sleep(0)
    raise ValueError('last') from error`).Traceback)
		for _, part := range []string{"in inner", "in outer", "ExceptionGroup", "ValueError: last"} {
			require.Contains(t, trace, part)
		}
		require.Equal(t, strings.Count(trace, `File "`), strings.Count(trace, `File "<eval-`), trace)
	})
	t.Run("rich values are outputs, and plain ones are not", func(t *testing.T) {
		result := child.tryEval(t, `class Picture:
    def __repr__(self): return 'picture'
    def _repr_png_(self): return b'\x89PNG' * 30000, {'width': 1}
    def _repr_latex_(self): return None
    def _repr_svg_(self): raise OSError('no ink')
class Table:
    def __repr__(self): return 'table'
    def _repr_html_(self): return '<b>é\n</b>'
    def _repr_mimebundle_(self, include, exclude): return {'application/json': {'a': [1]}}
display(Picture(), 1)
Table()`)
		require.Equal(t, []map[string]any{
			{"text/plain": "picture", "image/png": base64.StdEncoding.EncodeToString([]byte(strings.Repeat("\x89PNG", 30000)))},
			{"text/plain": "1"},
			{"text/plain": "table", "text/html": "<b>é\n</b>", "application/json": map[string]any{"a": []any{1.0}}},
		}, result.Outputs)
		require.Equal(t, "table", text(result.Result))
		require.Contains(t, result.Stderr, "Picture._repr_svg_ is left out: OSError: no ink")
		for _, plain := range []string{"1", "np.arange(3)", "Table", "os.stat('/')"} {
			require.Empty(t, child.tryEval(t, plain).Outputs, plain)
		}
	})
	t.Run("a timeout in the middle of an output keeps the variables", func(t *testing.T) {
		require.True(t, child.evalFor(t, 1, "while True: display({'text/plain': 'x' * 300_000}, raw=True)").TimedOut)
		require.Equal(t, "6", child.eval(t, "kept"))
	})
	t.Run("code that forks answers once", func(t *testing.T) {
		require.Equal(t, "True", child.eval(t, "pid = os.fork()\npid and os.waitpid(pid, 0)[1] == 0"))
		require.Equal(t, "6", child.eval(t, "kept"))
	})
}

func TestInterpreterIsReplacedWhenItIsLost(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	child := shared.spawnFrom(t, "python", api.ChildOptions{Env: map[string]string{"FROM": "spawn"}})[0]
	requireFresh := func() {
		t.Helper()
		require.Equal(t, "(False, 3, 'spawn')", child.eval(t, "import os; 'lost' in globals(), int(np.arange(3).sum()), os.environ['FROM']"))
	}
	require.Contains(t, text(child.tryEval(t, "lost = 1; import os; os.abort()").Error), "SIGABRT")
	requireFresh()
	deaf := child.evalFor(t, 2, "lost = 1; import signal; signal.signal(signal.SIGINT, signal.SIG_IGN)\nwhile True: pass")
	require.True(t, deaf.TimedOut)
	require.Contains(t, text(deaf.Error), "variables are lost")
	requireFresh()
}
