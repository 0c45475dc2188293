package e2e

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

// describeTree gives each path's mode, and its content or target.
func describeTree(t *testing.T, dir string) map[string]string {
	tree := map[string]string{}
	require.NoError(t, filepath.Walk(dir, func(name string, info fs.FileInfo, err error) error {
		if err == nil && name != dir {
			content, _ := os.ReadFile(name)
			target, _ := os.Readlink(name)
			tree[strings.TrimPrefix(name, dir)] = fmt.Sprint(info.Mode(), target, string(content))
		}
		return err
	}))
	return tree
}

func TestCopy(t *testing.T) {
	testenv.NotInLab(t)
	child, here := shared.one(t), t.TempDir()
	files, there, app := child.filesAs(""), child.ID+":", here+"/app"
	require.NoError(t, errors.Join(
		os.MkdirAll(app+"/sub/empty", 0o750), os.WriteFile(app+"/sub/run me", []byte("#!"), 0o755),
		os.WriteFile(app+"/日本\\\xff", nil, 0o600), os.Symlink("sub/run me", app+"/link"),
	))

	t.Run("a directory goes there and back", func(t *testing.T) {
		shared.ok(t, "cp", "--user", "user", app, there)
		require.Equal(t, "user", files.entry(t, "/home/user/app/sub/run me").Owner)
		shared.ok(t, "cp", there+"/home/user/app/.", there+"/srv")
		require.Contains(t, files.names(t, "/srv"), "link")
		shared.ok(t, "cp", there+"/srv", here+"/back")
		require.Equal(t, describeTree(t, app), describeTree(t, here+"/back"))
	})
	t.Run("files and archives go through pipes", func(t *testing.T) {
		require.Zero(t, shared.forkdWithInput("piped", "cp", "-", there+"note").status)
		require.Equal(t, "piped", shared.ok(t, "cp", there+"/root/note", "-"))
		archive := shared.forkd("cp", there+"/srv/sub", "-")
		require.Zero(t, shared.forkdWithInput(archive.stdout, "cp", "-", there+"/opt/new/").status)
		shared.ok(t, "cp", there+"/opt/new/run me", here)
		require.Equal(t, describeTree(t, app)["/sub/run me"], describeTree(t, here)["/run me"])
	})
	t.Run("what cannot be copied is named", func(t *testing.T) {
		child.eval(t, "import os; os.symlink('/etc', '/opt/new/out\\x1b')")
		result := shared.forkd("cp", there+"/opt/new", here)
		require.Equal(t, outcome{stderr: "forkd: left out out : it is a link to /etc, outside the directory\n"}, result)
		for words, args := range map[string][]string{
			"/missing: no such file": {there + "/missing", here + "/missing"}, "no such file": {here + "/missing", there},
			"must be in a sandbox": {app, here}, "not a directory": {app, there + "note"},
		} {
			result := shared.forkd("cp", args[0], args[1])
			require.NotZero(t, result.status)
			require.Contains(t, result.stderr, words)
		}
		require.NoFileExists(t, here+"/missing")
	})
}

// anonymousBytes leaves out the program's own pages, which are the page cache's.
func anonymousBytes(pid int) (size int64) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := bytes.Cut(status, []byte("RssAnon:"))
	_, _ = fmt.Sscan(string(rest), &size)
	return size << 10
}

// copyInBoundedMemory counts all of the command's memory as growth.
func copyInBoundedMemory(t *testing.T, from, to string) {
	var stderr bytes.Buffer
	cmd, daemon, began := shared.command("cp", from, to), shared.process.Process.Pid, time.Now()
	cmd.Stderr = &stderr
	before := anonymousBytes(daemon)
	require.NoError(t, cmd.Start())
	defer time.AfterFunc(4*patience, func() { _ = cmd.Process.Kill() }).Stop()
	ended := make(chan error, 1)
	go func() { ended <- cmd.Wait() }()
	var daemonGrowth, commandGrowth int64
	for ; len(ended) == 0; time.Sleep(20 * time.Millisecond) {
		daemonGrowth, commandGrowth = max(daemonGrowth, anonymousBytes(daemon)-before), max(commandGrowth, anonymousBytes(cmd.Process.Pid))
	}
	require.NoError(t, <-ended, stderr.String())
	t.Logf("to %s in %s: the daemon grew by %d MiB, the command to %d MiB", to, time.Since(began), daemonGrowth>>20, commandGrowth>>20)
	require.Positive(t, commandGrowth)
	require.LessOrEqual(t, max(daemonGrowth, commandGrowth), int64(64<<20))
}

func TestLargeFilesGoEachWayInBoundedMemory(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	for _, mib := range soakOr([]int64{200, 1024}, []int64{200}) {
		t.Run(fmt.Sprint(mib, "MiB"), func(t *testing.T) {
			local, remote := t.TempDir()+"/large", shared.one(t).ID+":/srv/large"
			sent, received := sha256.New(), sha256.New()
			file, err := os.Create(local)
			require.NoError(t, err)
			_, err = io.Copy(io.MultiWriter(file, sent), noise(mib<<20))
			require.NoError(t, errors.Join(err, file.Close()))

			copyInBoundedMemory(t, local, remote)
			require.NoError(t, os.Remove(local))
			copyInBoundedMemory(t, remote, local)

			file, err = os.Open(local)
			require.NoError(t, err)
			_, err = io.Copy(received, file)
			require.NoError(t, errors.Join(err, file.Close()))
			require.Equal(t, sent.Sum(nil), received.Sum(nil))
		})
	}
}
