package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// trap sees each system call by which a daemon, its plugins or its VMMs change the data directory, and can fail it.
type trap struct {
	dir string

	mu sync.Mutex
	// decide is given a call such as "fsync snapshots/*/vmstate". 0 lets it through.
	decide func(call string) syscall.Errno
}

// writeCall says which arguments name the file: a descriptor, a path, or a directory's descriptor and a path.
type writeCall struct {
	name     string
	fd, path int
}

const noArgument = -1

var writeCalls = map[int32]writeCall{
	unix.SYS_WRITE: {"write", 0, noArgument}, unix.SYS_WRITEV: {"write", 0, noArgument},
	unix.SYS_PWRITE64: {"write", 0, noArgument}, unix.SYS_PWRITEV: {"write", 0, noArgument},
	unix.SYS_COPY_FILE_RANGE: {"write", 2, noArgument}, unix.SYS_FTRUNCATE: {"truncate", 0, noArgument},
	unix.SYS_FSYNC: {"fsync", 0, noArgument}, unix.SYS_FDATASYNC: {"fsync", 0, noArgument},
	unix.SYS_OPENAT: {"create", 0, 1}, unix.SYS_MKNODAT: {"create", 0, 1}, unix.SYS_MKDIRAT: {"mkdir", 0, 1},
	unix.SYS_LINKAT: {"link", 2, 3}, unix.SYS_SYMLINKAT: {"link", 1, 2},
	unix.SYS_RENAMEAT: {"rename", 2, 3}, unix.SYS_RENAMEAT2: {"rename", 2, 3}, unix.SYS_UNLINKAT: {"remove", 0, 1},
}

func (p *trap) set(decide func(call string) syscall.Errno) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.decide = decide
}

// around runs start on a thread whose children are trapped. That thread ends with it.
func (p *trap) around(start func() error) error {
	outcome := make(chan error)
	go func() {
		runtime.LockOSThread()
		listener, err := trapThread()
		if err == nil {
			go p.answer(listener)
			err = start()
		}
		outcome <- err
	}()
	return <-outcome
}

func trapThread() (listener uintptr, err error) {
	const load, numberAt, lengthAt = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, 0, 32
	filter := []unix.SockFilter{
		// Go's scheduler wakes its poller with a write of 8 bytes. This thread would hold up a garbage collection in that, and so its own answer.
		{Code: load, K: numberAt}, {Code: unix.BPF_JMP | unix.BPF_JEQ, K: unix.SYS_WRITE, Jf: 3},
		{Code: load, K: lengthAt}, {Code: unix.BPF_JMP | unix.BPF_JEQ, K: 8, Jf: 1},
		{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW},
		{Code: load, K: numberAt},
	}
	for number := range writeCalls {
		filter = append(filter,
			unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ, K: uint32(number), Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_USER_NOTIF})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	// Without the second flag, a signal could have a call that was failed made again.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&program)))
	if errno != 0 {
		return 0, fmt.Errorf("trapping system calls: %w", errno)
	}
	return listener, nil
}

// notice and verdict are the kernel's seccomp_notif and seccomp_notif_resp.
type (
	notice struct {
		id           uint64
		pid, _       uint32
		number, _    int32
		_            uint64
		argumentList [6]uint64
	}
	verdict struct {
		id, _ uint64
		errno int32
		flags uint32
	}
)

// answer returns when the last trapped process has ended.
func (p *trap) answer(listener uintptr) {
	defer unix.Close(int(listener))
	for {
		ready := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		if _, _ = unix.Poll(ready, -1); ready[0].Revents&unix.POLLHUP != 0 {
			return
		} else if ready[0].Revents == 0 {
			continue
		}
		var n notice
		if _, _, errno := unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&n))); errno != 0 {
			continue
		}
		v := verdict{id: n.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE}
		if errno := p.judge(n); errno != 0 {
			v.errno, v.flags = -int32(errno), 0
		}
		_, _, _ = unix.Syscall(unix.SYS_IOCTL, listener, unix.SECCOMP_IOCTL_NOTIF_SEND, uintptr(unsafe.Pointer(&v)))
	}
}

var (
	randomPart = regexp.MustCompile(`\b(vm|snap|layer|seal|spare)-\w+|[0-9a-f]{64}|\d+`)
	// Logs are no state, and a fault in the private disk's own files is the guest's to meet.
	notTrapped = regexp.MustCompile(`\.log$|\.data$|\.blocks$|/mount/|^(fsync|write) disks(/\*)?(/disk\.json)?$`)
)

func (p *trap) judge(n notice) syscall.Errno {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.decide == nil || (n.number == unix.SYS_OPENAT && n.argumentList[2]&unix.O_CREAT == 0) {
		return 0
	}
	path := p.target(n)
	call := writeCalls[n.number].name + " " + randomPart.ReplaceAllString(path, "*")
	if path == "" || notTrapped.MatchString(call) {
		return 0
	}
	return p.decide(call)
}

// target is the file's path within the data directory, or in a jail, or else empty.
func (p *trap) target(n notice) (path string) {
	call := writeCalls[n.number]
	if call.path != noArgument {
		buffer := make([]byte, unix.PathMax)
		if memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", n.pid)); err == nil {
			_, _ = memory.ReadAt(buffer, int64(n.argumentList[call.path]))
			memory.Close()
		}
		name, _, _ := bytes.Cut(buffer, []byte{0})
		path = string(name)
	}
	if !filepath.IsAbs(path) {
		open, _ := os.Readlink(fmt.Sprintf("/proc/%d/fd/%d", n.pid, int32(n.argumentList[call.fd])))
		path = filepath.Join(open, path)
	}
	if slices.Contains([]string{"/capture/state", "/capture/memory"}, path) {
		return path
	}
	if within, found := strings.CutPrefix(path+"/", p.dir+"/"); found {
		return filepath.Clean(within)
	}
	return ""
}
