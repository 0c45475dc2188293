package e2e

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/testenv"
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
	t.Run("code that forks answers once", func(t *testing.T) {
		require.Equal(t, "True", child.eval(t, "pid = os.fork()\npid and os.waitpid(pid, 0)[1] == 0"))
		require.Equal(t, "6", child.eval(t, "kept"))
	})
}

func TestInterpreterIsReplacedWhenItIsLost(t *testing.T) {
	testenv.SlowInLab(t)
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
