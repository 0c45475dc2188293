package jail

import (
	"bufio"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

const inmateArgument = "be-the-inmate"

var user = User{UID: 1900200001, GID: 1900200000, MaxThreads: 128}

func TestMain(m *testing.M) {
	if len(os.Args) != 2 || os.Args[1] != inmateArgument {
		os.Exit(m.Run())
	}
	// It answers each line of descriptor 3 with the error of that attempt.
	var held int
	for orders := bufio.NewScanner(os.NewFile(3, "orders")); orders.Scan(); {
		var err error
		switch verb, path, _ := strings.Cut(orders.Text(), " "); verb {
		case "read":
			_, err = unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
		case "write":
			held, err = unix.Open(path, unix.O_RDWR|unix.O_CLOEXEC, 0)
		case "close":
			err = unix.Close(held)
		case "chmod":
			err = unix.Chmod(path, 0o777)
		case "socket":
			_, err = unix.Socket(unix.AF_INET, unix.SOCK_STREAM, 0)
		case "unshare":
			err = unix.Unshare(unix.CLONE_FS) // which needs no capability
		case "userns":
			_, err = syscall.ForkExec("/absent", nil, &syscall.ProcAttr{Sys: &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWUSER}})
		}
		fmt.Println(err)
	}
}

// inmate runs this program in a jail that holds the files "own" and "shared".
func inmate(t *testing.T) (try func(order string) string, namespace *os.File) {
	if err := checkCapabilities(); err != nil {
		t.Skip("SKIPPING: no jail here: ", err)
	}
	self, err := os.Executable()
	require.NoError(t, err)
	template, err := NewTemplate(t.TempDir(), Contents{Program: self, Slots: []string{"/slot"}})
	require.NoError(t, err)
	defer template.Close()
	cell := Cell{User: user, Dir: t.TempDir(), Files: []File{{newFile(t), WorkDir + "/own", Own}, {newFile(t), WorkDir + "/shared", Shared}}}
	require.NoError(t, os.Chmod(cell.Dir, 0o755))
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	ours, theirs := os.NewFile(uintptr(pair[0]), "inmate"), uintptr(pair[1])
	pid, err := template.Start(cell, []string{inmateArgument}, syscall.ProcAttr{Files: []uintptr{theirs, theirs, os.Stderr.Fd(), theirs}, Sys: &syscall.SysProcAttr{}})
	require.NoError(t, err)
	unix.Close(pair[1])
	namespace, err = os.Open(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	require.NoError(t, err)
	t.Cleanup(func() {
		ours.Close()
		namespace.Close()
		_, _ = unix.Wait4(pid, nil, 0, nil)
	})
	replies := bufio.NewScanner(ours)
	return func(order string) string {
		fmt.Fprintln(ours, order)
		require.True(t, replies.Scan())
		return replies.Text()
	}, namespace
}

func newFile(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(path, nil, 0o600))
	return path
}

func TestWhatAnInmateMayDo(t *testing.T) {
	try, _ := inmate(t)
	for order, outcome := range map[string]error{
		"write own": nil, "read shared": nil, "write shared": unix.EACCES, "chmod own": unix.EPERM, "chmod shared": unix.EROFS,
		"read /etc/passwd": unix.ENOENT, "read /../../jail": unix.ENOENT, "socket": unix.EPERM, "userns": unix.EPERM, "unshare": unix.EPERM,
	} {
		require.Equal(t, fmt.Sprint(outcome), try(order), order)
	}
}

func TestAFileThatIsHeldCannotBeWithdrawn(t *testing.T) {
	try, namespace := inmate(t)
	require.NoError(t, Add(namespace, user, []File{{newFile(t), "/slot", Own}}))
	require.Equal(t, "<nil>", try("write /slot"))
	require.ErrorIs(t, Withdraw(namespace, "/slot"), unix.EBUSY)
	require.Equal(t, "<nil>", try("close"))
	for range 2 {
		require.NoError(t, Withdraw(namespace, "/slot"))
	}
	require.NotEqual(t, "<nil>", try("write /slot"))
}
