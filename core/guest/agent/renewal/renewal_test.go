package renewal

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// child is a process of the test's own that answers each line of code with a line.
type child struct {
	*testing.T
	*Processes
	input   io.Writer
	answers *bufio.Reader
}

func start(t *testing.T, program string, args ...string) *child {
	if _, err := exec.LookPath(program); err != nil {
		t.Skip(err)
	}
	cmd := exec.CommandContext(t.Context(), program, args...)
	cmd.Dir, cmd.Stderr = t.TempDir(), os.Stderr
	input, err := cmd.StdinPipe()
	require.NoError(t, err)
	output, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	t.Cleanup(func() { _ = cmd.Wait() })
	return &child{T: t, Processes: only(cmd), input: input, answers: bufio.NewReader(output)}
}

func only(cmd *exec.Cmd) *Processes {
	return &Processes{List: func() []int { return []int{cmd.Process.Pid} }, Threads: func() int { return -1 }}
}

func startPython(t *testing.T) *child {
	return start(t, "python3", "-c", "import sys\nfor line in sys.stdin: exec(line); print(globals().get('answer'), flush=True)")
}

func (c *child) run(code string) string {
	_, err := fmt.Fprintln(c.input, code)
	require.NoError(c, err)
	answer, err := c.answers.ReadString('\n')
	require.NoError(c, err)
	return strings.TrimSpace(answer)
}

func (c *child) renew() { require.NoError(c, c.Renew()) }

// reseeded says of each primary generator whether it has a seed from after the last renewal.
func (c *child) reseeded() (each []bool) {
	for _, m := range c.known[0].modules {
		var tail [1]drbgTail
		if m.openSSL != nil && m.openSSL.primary != 0 && read(c.known[0], m.openSSL.primary, tail[:]) {
			each = append(each, tail[0].reseedTime != 0)
		}
	}
	return each
}

// requireReseeds needs a draw to reach the kernel through the primary, in each of several generations.
func (c *child) requireReseeds(draw string) {
	c.run(draw)
	for range 3 {
		c.renew()
		require.Equal(c, []bool{false}, c.reseeded())
		c.run(draw)
		require.Equal(c, []bool{true}, c.reseeded())
	}
}

func TestEveryThreadsGeneratorsReseed(t *testing.T) {
	c := startPython(t)
	c.run("import ssl, concurrent.futures; thread = concurrent.futures.ThreadPoolExecutor(1)")
	c.renew() // a copy that has drawn nothing yet is found later all the same
	c.requireReseeds("ssl.RAND_bytes(8)")
	c.requireReseeds("thread.submit(ssl.RAND_bytes, 8).result()")
}

// FORKD_TEST_LIBCRYPTO adds other versions, as a pattern of paths.
func TestALibraryThatIsLoadedLaterReseeds(t *testing.T) {
	libraries, _ := filepath.Glob("/usr/lib/*/libcrypto.so.*")
	others, _ := filepath.Glob(os.Getenv("FORKD_TEST_LIBCRYPTO"))
	if libraries = append(libraries, others...); len(libraries) == 0 {
		t.Skip("there is no libcrypto")
	}
	for _, library := range libraries {
		t.Run(library, func(t *testing.T) {
			c := startPython(t)
			c.run("import ctypes, os, shutil; out = ctypes.create_string_buffer(8)")
			c.renew()
			c.run(fmt.Sprintf("lib = ctypes.CDLL(shutil.copy(%q, './renamed.so')); os.remove('renamed.so')", library))
			c.requireReseeds("lib.RAND_bytes(out, 8)")
			c.requireReseeds("lib.RAND_priv_bytes(out, 8)")
		})
	}
}

func TestNodeReseeds(t *testing.T) {
	c := start(t, "node", "-e", "readline.createInterface(process.stdin).on('line', line => console.log(String(eval(line))))")
	c.requireReseeds("require('crypto').randomBytes(8).length")
}

func TestOnlyALonePageIsWiped(t *testing.T) {
	c := startPython(t)
	c.run("import mmap; areas = [mmap.mmap(-1, size, mmap.MAP_PRIVATE) for size in (4096, 4096, 8192)]")
	c.run("areas[0].madvise(18); areas[2].madvise(18) # MADV_WIPEONFORK")
	c.renew()
	c.known[0].modules = []*module{{mayWipeOnFork: true}}
	for range 2 {
		c.run("for area in areas: area[0] = 1")
		c.renew()
		require.Equal(t, "[0, 1, 1]", c.run("answer = [area[0] for area in areas]"))
	}
}

func TestAProcessThatHasEndedIsForgotten(t *testing.T) {
	cmd := exec.CommandContext(t.Context(), "sleep", "600")
	require.NoError(t, cmd.Start())
	processes := only(cmd)
	require.NoError(t, processes.Renew())
	require.Len(t, processes.known, 1)
	require.NoError(t, cmd.Process.Kill())
	require.Error(t, cmd.Wait())
	require.NoError(t, processes.Renew())
	require.Empty(t, processes.known)
}
