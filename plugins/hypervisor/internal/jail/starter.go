package jail

import (
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/host"
)

// A starter is a thread that has the filter and the empty bounding set which a jail's program inherits.
// Those cost more than the rest of a jail, so it makes one jail after another.

// starterLinger is how long one waits for its next jail.
const starterLinger = time.Minute

// starterKey, in an argument that they ignore, lets a starter's unshare and setns pass its own filter. No program learns it.
var starterKey = rand.Uint64()

func unshare(kinds uintptr) error { return withKey(unix.SYS_UNSHARE, kinds, 0) }

func setns(namespace *os.File, kind uintptr) error {
	return withKey(unix.SYS_SETNS, namespace.Fd(), kind)
}

func withKey(call, first, second uintptr) error {
	if _, _, errno := unix.Syscall(call, first, second, uintptr(starterKey)); errno != 0 {
		return errno
	}
	return nil
}

type order struct {
	work func() error
	done chan error
}

// orders reach the idle starters, by the filter that they have.
var orders = map[bool]chan order{false: make(chan order), true: make(chan order)}

// atWork keeps a burst of jails from making a starter for each.
var atWork = make(chan struct{}, runtime.GOMAXPROCS(0))

// onStarter runs work, which may change the thread's mount and network namespaces. A trap is part of the filter, so it takes a new starter.
func onStarter(inputForWriting bool, trap *Trap, work func() error) error {
	next, wanted := orders[inputForWriting], order{work, make(chan error, 1)}
	if trap != nil {
		return host.OnSpareThread(func() error {
			if err := confine(inputForWriting, trap); err != nil {
				return err
			}
			return work()
		})
	}
	atWork <- struct{}{}
	defer func() { <-atWork }()
	select {
	case next <- wanted:
	default:
		go func() {
			if err := host.OnSpareThread(func() error { return serve(inputForWriting, wanted, next) }); err != nil {
				wanted.done <- err
			}
		}()
	}
	return <-wanted.done
}

func confine(inputForWriting bool, trap *Trap) error {
	if err := renounce(); err != nil {
		return fmt.Errorf("dropping capabilities: %w", err)
	}
	return installFilter(inputForWriting, trap)
}

// serve returns an error only if it could not begin.
func serve(inputForWriting bool, current order, next <-chan order) error {
	mounts, err := os.Open("/proc/thread-self/ns/mnt")
	if err != nil {
		return err
	}
	defer mounts.Close()
	network, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer network.Close()
	if err := confine(inputForWriting, nil); err != nil {
		return err
	}
	for {
		err := current.work()
		// It leaves first, or it would keep the jail's files open.
		isBack := setns(mounts, unix.CLONE_NEWNS) == nil && setns(network, unix.CLONE_NEWNET) == nil
		if current.done <- err; err != nil || !isBack {
			return nil
		}
		select {
		case current = <-next:
		case <-time.After(starterLinger):
			return nil
		}
	}
}
