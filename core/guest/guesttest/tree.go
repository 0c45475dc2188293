package guesttest

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"path"
	"syscall"

	"github.com/forkd/forkd/core/guest/ignore"
	"github.com/forkd/forkd/core/guest/wire"
)

// operateOnTree is the guest's part of a diff and a merge. It knows nothing of git or of the image.
func (e editor) operateOnTree(j *job, op *wire.FileOp, root string) error {
	switch op.GetAction() {
	case wire.FileAction_FILE_ACTION_SURVEY:
		if top := e.files[root]; top != nil && !top.isDir() {
			return fmt.Errorf("%s is a file, and a diff or a merge takes a directory: %w", root, syscall.ENOTDIR)
		} else if top != nil {
			e.files.survey(j, root, root, ignore.Excluding(op.GetExclude()))
		}
	case wire.FileAction_FILE_ACTION_INSPECT:
		for _, name := range op.GetNames() {
			if entry := e.files.inspect(root, path.Join(root, string(name))); entry != nil {
				j.send(entry)
			}
		}
	case wire.FileAction_FILE_ACTION_CONTENTS:
		for _, name := range op.GetNames() {
			data, err := e.files.read(path.Join(root, string(name)))
			if err != nil {
				return err
			}
			_, _ = j.Write(data)
		}
	case wire.FileAction_FILE_ACTION_APPLY:
		return e.apply(root, op.GetEdits(), bytes.NewBuffer(j.Input))
	default:
		return fmt.Errorf("the stand-in agent does not know %s", op.GetAction())
	}
	return nil
}

func (files fileSystem) treeEntry(root, name string) *wire.TreeEntry {
	f := files[name]
	entry := &wire.TreeEntry{
		Name: []byte(relative(root, name)), Mode: f.Mode, Size: int64(len(f.Data)), Uid: f.UID, Gid: f.UID,
		ChangedUnixNanos: f.Changed, ModifiedUnixNanos: f.Changed,
	}
	if f.isLink() {
		entry.Target = f.Data
	}
	return entry
}

func (files fileSystem) survey(j *job, root, name string, excluded ignore.Rules) {
	j.send(files.treeEntry(root, name))
	children, _ := files.list(name) // a file has none
	for _, child := range children {
		if !excluded.Match(relative(root, child), files[child].isDir()) {
			files.survey(j, root, child, excluded)
		}
	}
}

// inspect returns nil for a name that does not exist.
func (files fileSystem) inspect(root, name string) *wire.TreeEntry {
	f := files[name]
	if f == nil {
		return nil
	}
	entry := files.treeEntry(root, name)
	if children, _ := files.list(name); f.isDir() {
		entry.Children = uint32(len(children))
	} else if !f.isLink() {
		digest := sha256.Sum256(f.Data)
		entry.Digest = digest[:]
	}
	return entry
}

func (e editor) apply(root string, edits []*wire.Edit, contents *bytes.Buffer) error {
	for _, edit := range edits {
		name, expected := path.Join(root, string(edit.GetName())), edit.GetExpected()
		if found := e.files.inspect(root, name); found.GetMode() != expected.GetMode() || !bytes.Equal(found.GetDigest(), expected.GetDigest()) {
			return fmt.Errorf("%s changed meanwhile, so nothing was done: %w", name, syscall.EBUSY)
		}
	}
	for _, edit := range edits {
		name, wanted := path.Join(root, string(edit.GetName())), edit.GetWanted()
		if wanted == nil {
			_ = e.remove(name) // it may have gone with its directory
			continue
		}
		f := &file{Mode: wanted.GetMode(), UID: wanted.GetUid(), Data: wanted.GetTarget()}
		if edit.GetKeepContent() {
			f.Data = e.files[name].Data
		} else if !f.isDir() && !f.isLink() {
			f.Data = bytes.Clone(contents.Next(int(wanted.GetSize())))
		}
		if err := e.mkdirAll(path.Dir(name)); err != nil {
			return err
		}
		e.put(name, f)
	}
	return nil
}
