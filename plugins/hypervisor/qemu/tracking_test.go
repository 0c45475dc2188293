package qemu

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/layer"
)

// writer stands in for QEMU: it maps a file privately, has a thread that waits, and writes the pages that it is told to.
const writer = `
import mmap, sys, tempfile, threading
file = tempfile.TemporaryFile(); file.truncate(4099 * 4096)
memory = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE)
done = threading.Event(); waiter = threading.Thread(target=done.wait); waiter.start()
for line in sys.stdin:
    for page in line.split(): memory[int(page) * 4096] += 1
    print(flush=True)
done.set(); waiter.join()`

func TestTrackingListsWhatChangedSinceItWasLastAsked(t *testing.T) {
	cmd := exec.Command("python3", "-c", writer)
	orders, _ := cmd.StdinPipe()
	answers, _ := cmd.StdoutPipe()
	cmd.Stderr = os.Stderr
	require.NoError(t, cmd.Start())
	defer func() {
		orders.Close()
		require.NoError(t, cmd.Wait(), "the borrowed thread goes on as before")
	}()
	lines := bufio.NewScanner(answers)
	write := func(pages string) {
		fmt.Fprintln(orders, pages)
		require.True(t, lines.Scan())
	}
	write("1 2")
	m, err := findMapping(cmd.Process.Pid, 4099*pageSize)
	require.NoError(t, err)
	requirePages := func(list func() ([]layer.Extent, error), first, count int64) {
		t.Helper()
		extents, err := list()
		require.NoError(t, err)
		require.Equal(t, []layer.Extent{{Offset: first * pageSize, Length: count * pageSize}}, extents)
	}

	write("") // by now its thread waits
	if err := m.track(); err != nil && (os.Geteuid() != 0 || strings.Contains(err.Error(), "Linux 6.7")) {
		t.Skip("SKIPPING: ", err)
	} else {
		require.NoError(t, err)
	}
	requirePages(m.changedPages, 1, 2)
	require.NoError(t, m.forgetChanges())
	write("2 3")
	require.NoError(t, m.track(), "as after a restart of the plugin")
	requirePages(m.changedPages, 2, 2)
	requirePages(m.writtenPages, 1, 3)
}
