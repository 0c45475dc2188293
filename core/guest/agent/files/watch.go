package files

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/encoding/protodelim"

	"github.com/forkd/forkd/core/guest/wire"
)

const (
	additions = unix.IN_CREATE | unix.IN_MOVED_TO
	removals  = unix.IN_DELETE | unix.IN_MOVED_FROM
	endings   = unix.IN_DELETE_SELF | unix.IN_MOVE_SELF | unix.IN_UNMOUNT
	watchMask = additions | removals | endings | unix.IN_MODIFY | unix.IN_ATTRIB | unix.IN_EXCL_UNLINK | unix.IN_ONLYDIR
)

type watcher struct {
	inotify             int
	root                string
	recursive, detailed bool
	// only is the path of the one file that is watched, through its directory, so that it may be replaced.
	only        string
	directories map[int]string
	// replacing is the cookie of a rename that puts an upload in an older file's place.
	replacing uint32
	output    *bufio.Writer
	// last is the latest event not yet flushed, which is not repeated.
	last *wire.FileEvent
}

// Watch writes an event for each change to a file, or in a directory, until ctx ends or the directory is gone.
// With flushes it is detailed, and answers each byte of them with READY, after all earlier events.
func Watch(ctx context.Context, name string, recursive bool, flushes io.Reader, output *bufio.Writer) error {
	info, err := os.Stat(name)
	if err != nil {
		return err
	}
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if errors.Is(err, unix.EMFILE) {
		return Refuse(unix.E2BIG, "the guest has as many watches as its fs.inotify.max_user_instances allows")
	} else if err != nil {
		return err
	}
	events := os.NewFile(uintptr(fd), "inotify")
	defer events.Close()
	wake := func() { _ = events.SetReadDeadline(time.Unix(1, 0)) }
	defer context.AfterFunc(ctx, wake)()
	var owed atomic.Int64
	if flushes != nil {
		go func() {
			for asked := bufio.NewReaderSize(flushes, 16); ; wake() {
				if _, err := asked.ReadByte(); err != nil {
					return
				}
				owed.Add(1)
			}
		}()
	}

	w := &watcher{inotify: fd, root: name, recursive: recursive, detailed: flushes != nil, directories: map[int]string{}, output: output}
	if !info.IsDir() {
		if w.only, err = (resolver{root: "/"}).followFile(name); err != nil {
			return failed(name, err)
		}
		w.root, w.recursive = path.Dir(w.only), false
	}
	if err := w.add(w.root, false); err != nil {
		return err
	}
	err = w.report(wire.FileChange_FILE_CHANGE_READY, "")
	for buffer := make([]byte, 64<<10); ; {
		if err := errors.Join(err, output.Flush()); err != nil {
			return err
		}
		w.last = nil
		var n int
		if n, err = events.Read(buffer); err == nil {
			err = w.handleAll(buffer[:n])
		} else if errors.Is(err, os.ErrDeadlineExceeded) {
			if err = errors.Join(events.SetReadDeadline(time.Time{}), ctx.Err()); err == nil {
				err = w.catchUp(owed.Swap(0), buffer)
			}
		}
	}
}

// catchUp reports the events that are waiting, and then says so as often as it was asked.
func (w *watcher) catchUp(asked int64, buffer []byte) (err error) {
	waiting, _ := unix.IoctlGetInt(w.inotify, unix.TIOCINQ)
	for n := 0; waiting > 0 && err == nil; waiting -= n {
		if n, err = unix.Read(w.inotify, buffer); err == nil {
			err = w.handleAll(buffer[:n])
		}
	}
	for ; asked > 0 && err == nil; asked-- {
		w.last = nil
		err = w.report(wire.FileChange_FILE_CHANGE_READY, "")
	}
	return err
}

func (w *watcher) either(plain, detailed wire.FileChange) wire.FileChange {
	if w.detailed {
		return detailed
	}
	return plain
}

// add watches a directory. With announce, it also reports what came into it before that.
func (w *watcher) add(dir string, announce bool) error {
	id, err := unix.InotifyAddWatch(w.inotify, dir, watchMask)
	if errors.Is(err, unix.ENOSPC) {
		return Refuse(unix.E2BIG, "%s has more directories than the guest's fs.inotify.max_user_watches allows", w.root)
	}
	if err == nil {
		w.directories[id] = dir
	}
	if err == nil && w.recursive {
		err = eachChild(dir, walkedNames, func(name string, info fs.FileInfo) error {
			if announce {
				if err := w.report(wire.FileChange_FILE_CHANGE_CREATED, name); err != nil {
					return err
				}
			}
			if !info.IsDir() {
				return nil
			}
			return w.add(name, announce)
		})
	}
	// Below the root, a directory may be gone again, or be another user's.
	if dir != w.root && (errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.EACCES)) {
		return nil
	}
	return failed(dir, err)
}

func (w *watcher) forget(dir string) {
	for id, name := range w.directories {
		if within(name, dir) {
			_, _ = unix.InotifyRmWatch(w.inotify, uint32(id))
			delete(w.directories, id)
		}
	}
}

func (w *watcher) handleAll(records []byte) error {
	for len(records) > 0 {
		var event unix.InotifyEvent
		size, err := binary.Decode(records, binary.NativeEndian, &event)
		if err != nil {
			return err
		}
		end := size + int(event.Len)
		if err := w.handle(event, string(bytes.TrimRight(records[size:end], "\x00"))); err != nil {
			return err
		}
		records = records[end:]
	}
	return nil
}

func (w *watcher) handle(event unix.InotifyEvent, base string) error {
	is := func(mask uint32) bool { return event.Mask&mask != 0 }
	dir, known := w.directories[int(event.Wd)]
	name := path.Join(dir, base)
	switch {
	case is(unix.IN_Q_OVERFLOW):
		// New directories may be among what was lost.
		return errors.Join(w.add(w.root, false), w.report(wire.FileChange_FILE_CHANGE_OVERFLOW, ""))
	case is(endings) && dir == w.root:
		return errors.Join(w.report(wire.FileChange_FILE_CHANGE_REMOVED, dir), Refuse(unix.ENOENT, "%s was removed or moved", dir))
	case is(unix.IN_IGNORED):
		delete(w.directories, int(event.Wd))
	case strings.HasPrefix(base, draftPrefix):
		if is(unix.IN_MOVED_FROM) && strings.HasPrefix(base, replacementPrefix) {
			w.replacing = event.Cookie
		}
	case !known || base == "" || (w.only != "" && name != w.only):
	case is(unix.IN_MODIFY), is(unix.IN_MOVED_TO) && event.Cookie == w.replacing:
		return w.report(wire.FileChange_FILE_CHANGE_MODIFIED, name)
	case is(unix.IN_ATTRIB):
		if _, err := os.Lstat(name); err == nil { // and not a file that has no name
			return w.report(w.either(wire.FileChange_FILE_CHANGE_MODIFIED, wire.FileChange_FILE_CHANGE_ATTRIBUTES), name)
		}
	case is(unix.IN_MOVED_FROM):
		if is(unix.IN_ISDIR) {
			w.forget(name)
		}
		return w.report(w.either(wire.FileChange_FILE_CHANGE_REMOVED, wire.FileChange_FILE_CHANGE_MOVED_AWAY), name)
	case is(unix.IN_DELETE):
		return w.report(wire.FileChange_FILE_CHANGE_REMOVED, name)
	case is(additions):
		if err := w.report(wire.FileChange_FILE_CHANGE_CREATED, name); err != nil || !is(unix.IN_ISDIR) || !w.recursive {
			return err
		}
		return w.add(name, true)
	}
	return nil
}

func (w *watcher) report(change wire.FileChange, name string) error {
	if w.last != nil && w.last.GetChange() == change && string(w.last.GetPath()) == name {
		return nil
	}
	w.last = &wire.FileEvent{Change: change, Path: []byte(name)}
	_, err := protodelim.MarshalTo(w.output, w.last)
	return err
}
