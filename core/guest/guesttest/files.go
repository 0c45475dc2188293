package guesttest

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"
	"syscall"

	"google.golang.org/protobuf/encoding/protodelim"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/guest/wire"
)

// stepFile carries out an operation once all its input is there.
func (g *Guest) stepFile(j *job) {
	op := j.Start.GetFile()
	who, known := g.files.account(op.GetUser())
	e, name := editor{g, who}, who.resolve(op.GetDir(), string(op.GetPath()))
	var err error
	switch {
	case !known:
		err = fmt.Errorf("the guest has no user %q: %w", op.GetUser(), syscall.EINVAL)
	case op.GetAction() == wire.FileAction_FILE_ACTION_WATCH:
		if err = e.watch(j, name); err == nil {
			return
		}
	case j.Start.GetFed() && !j.InputClosed:
		return
	default:
		err = e.operate(j, op, name)
	}
	if errno, _ := errors.AsType[syscall.Errno](err); err != nil {
		g.finish(j, &wire.Exit{Code: 1, Failure: err.Error(), Errno: int32(errno)})
	} else {
		g.finish(j, &wire.Exit{HasResult: true})
	}
}

func (e editor) operate(j *job, op *wire.FileOp, name string) error {
	switch op.GetAction() {
	case wire.FileAction_FILE_ACTION_READ:
		data, err := e.files.read(name)
		_, _ = j.Write(data)
		return err
	case wire.FileAction_FILE_ACTION_WRITE:
		err := e.writeWithParents(name, j.Input, op.Mode)
		if err == nil && op.GetDetail() != "" {
			e.files[name].Attributes = op.GetAttributes()
		}
		return err
	case wire.FileAction_FILE_ACTION_STAT:
		_, err := e.files.find(name)
		if err == nil {
			j.send(e.files.entry(name))
		}
		return err
	case wire.FileAction_FILE_ACTION_LIST:
		names, err := e.files.list(name)
		for _, each := range names {
			j.send(e.files.entry(each))
		}
		return err
	case wire.FileAction_FILE_ACTION_REMOVE:
		return e.remove(name)
	case wire.FileAction_FILE_ACTION_MOVE:
		return e.move(name, e.resolve(op.GetDir(), string(op.GetTo())))
	case wire.FileAction_FILE_ACTION_MKDIR:
		return e.mkdirAll(name)
	case wire.FileAction_FILE_ACTION_ARCHIVE:
		return e.files.archive(name, j)
	case wire.FileAction_FILE_ACTION_EXTRACT:
		return e.extract(name, j.Input)
	}
	return e.operateOnTree(j, op, name)
}

func (j *job) send(message proto.Message) {
	var record bytes.Buffer
	_, _ = protodelim.MarshalTo(&record, message)
	_, _ = record.WriteTo(j)
}

func (e editor) writeWithParents(name string, data []byte, mode *uint32) error {
	err := e.mkdirAll(path.Dir(name))
	if err == nil {
		err = e.write(name, data)
	}
	if err == nil && mode != nil {
		e.files[name].Mode = syscall.S_IFREG | *mode
	}
	return err
}

func (files fileSystem) entry(name string) *wire.FileEntry {
	f := files[name]
	owner, _ := files.account(strconv.Itoa(int(f.UID)))
	entry := &wire.FileEntry{
		Path: []byte(name), Mode: f.Mode, Size: int64(len(f.Data)), Owner: owner.name, Group: owner.name,
		ModifiedUnixMicros: f.Changed / 1000, Attributes: f.Attributes,
	}
	if f.isLink() {
		entry.Target = f.Data
	}
	return entry
}

// watch sends READY at first, and for each byte of input. Its program's Dir is what it watches.
func (e editor) watch(j *job, name string) error {
	readies := len(j.Input)
	if j.Input = nil; j.Program.Dir == "" {
		if _, err := e.files.find(name); err != nil {
			return err
		}
		j.Program.Dir = name
		readies++
	}
	for range readies {
		j.send(&wire.FileEvent{})
	}
	return nil
}

func (g *Guest) notify(change wire.FileChange, name string) {
	for _, j := range g.kernel.Jobs {
		op, watched := j.Start.GetFile(), j.Program.Dir
		if op != nil && watched != "" && (name == watched || path.Dir(name) == watched || (op.GetRecursive() && isBelow(watched, name))) {
			j.send(&wire.FileEvent{Change: change, Path: []byte(name)})
		}
	}
}

func (files fileSystem) archive(dir string, output io.Writer) error {
	if _, err := files.list(dir); err != nil {
		return err
	}
	archive := tar.NewWriter(output)
	for _, name := range files.below(dir) {
		f := files[name]
		header, data := &tar.Header{Name: relative(dir, name), Mode: int64(f.Mode &^ syscall.S_IFMT), Uid: int(f.UID)}, f.Data
		if f.isDir() {
			header.Typeflag, header.Name = tar.TypeDir, header.Name+"/"
		} else if f.isLink() {
			header.Typeflag, header.Linkname, data = tar.TypeSymlink, string(data), nil
		}
		header.Size = int64(len(data))
		if err := archive.WriteHeader(header); err != nil {
			return err
		}
		_, _ = archive.Write(data) // Close reports a failure
	}
	return archive.Close()
}

func relative(dir, name string) string { return strings.TrimPrefix(strings.TrimPrefix(name, dir), "/") }

func (e editor) extract(dir string, input []byte) error {
	archive := tar.NewReader(bytes.NewReader(input))
	for err := e.mkdirAll(dir); ; {
		if err != nil {
			return err
		}
		header, nextErr := archive.Next()
		data, readErr := io.ReadAll(archive)
		if errors.Is(nextErr, io.EOF) {
			return nil
		} else if nextErr != nil || readErr != nil {
			return fmt.Errorf("the archive is not a whole tar: %w", syscall.EINVAL)
		}
		switch name := path.Join(dir, path.Clean("/"+header.Name)); header.Typeflag {
		case tar.TypeDir:
			err = e.mkdirAll(name)
		case tar.TypeSymlink:
			err = e.mkdirAll(path.Dir(name))
			e.put(name, &file{Mode: syscall.S_IFLNK | 0o777, Data: []byte(header.Linkname), UID: e.uid})
		default:
			err = e.writeWithParents(name, data, new(uint32(header.Mode)&0o777))
		}
	}
}
