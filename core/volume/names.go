package volume

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// maxListed bounds the entries in one answer.
const maxListed = 1024

// findPlace returns a place whose directory must be closed.
func (g *grant) findPlace(node *wire.VolumeNode, name []byte) (place, error) {
	if err := checkName(string(name)); err != nil {
		return place{}, err
	} else if len(node.GetPath())+1+len(name) >= unix.PathMax {
		return place{}, unix.ENAMETOOLONG
	}
	dir, err := g.findNode(node)
	return place{dir, string(name)}, err
}

// onName carries out a call on a name in a directory.
func (s *session) onName(g *grant, call *wire.VolumeCall, answer *wire.VolumeAnswer) error {
	at, err := g.findPlace(call.GetNode(), call.GetName())
	if err != nil {
		return err
	}
	defer at.dir.Close()
	switch call.GetOp() {
	case wire.VolumeOp_VOLUME_OP_LOOKUP:
	case wire.VolumeOp_VOLUME_OP_CREATE:
		answer.Attr, err = s.create(g, call, at)
		return err
	case wire.VolumeOp_VOLUME_OP_MKDIR:
		err = g.mkdir(at, call.GetMode())
	case wire.VolumeOp_VOLUME_OP_SYMLINK:
		err = g.symlink(at, string(call.GetData()))
	case wire.VolumeOp_VOLUME_OP_LINK:
		var file *os.File
		if file, err = g.findNode(call.GetOther()); err == nil {
			defer file.Close()
			err = g.link(at, file)
		}
	case wire.VolumeOp_VOLUME_OP_UNLINK:
		return g.unlink(at, 0)
	case wire.VolumeOp_VOLUME_OP_RMDIR:
		return g.unlink(at, unix.AT_REMOVEDIR)
	case wire.VolumeOp_VOLUME_OP_RENAME:
		return g.move(at, call, answer)
	default:
		return unix.ENOSYS
	}
	if err == nil {
		answer.Attr, err = g.lookUp(at)
	}
	return err
}

func (g *grant) lookUp(at place) (*wire.VolumeAttr, error) {
	found, err := at.open(unix.O_PATH)
	if err != nil {
		return nil, err
	}
	attr, err := statAt(found, "")
	if err != nil || isKind(attr, unix.S_IFDIR) { // a directory's name is cached, so it must turn stale
		found.Close()
	} else {
		g.sighted.add(found, idOf(attr))
	}
	return attr, err
}

// create opens the file that is there already unless O_EXCL is set, since another sandbox may just have made it.
func (s *session) create(g *grant, call *wire.VolumeCall, at place) (*wire.VolumeAttr, error) {
	if err := s.checkOpenFiles(); err != nil {
		return nil, err
	}
	file, err := g.create(at, call.GetMode(), g.accessOf(call))
	switch {
	case err == nil && call.GetHandle() == 0:
		defer file.Close()
		return statAt(file, "")
	case err == nil:
		return g.keep(call.GetHandle(), file)
	case !errors.Is(err, unix.EEXIST) || call.GetFlags()&unix.O_EXCL != 0:
		return nil, err
	}
	found, err := at.open(unix.O_PATH)
	if err != nil {
		return nil, unix.ESTALE // which makes the guest start again
	}
	defer found.Close()
	if attr, _ := statAt(found, ""); !isKind(attr, unix.S_IFREG) {
		return nil, unix.ESTALE
	}
	return s.open(g, call, found, call.GetFlags()&unix.O_TRUNC != 0)
}

func (g *grant) move(from place, call *wire.VolumeCall, answer *wire.VolumeAnswer) error {
	to, err := g.findPlace(call.GetOther(), call.GetOtherName())
	if err != nil {
		return err
	}
	defer to.dir.Close()
	if err := g.rename(from, to, call.GetFlags()); err != nil {
		return err
	}
	for _, at := range []place{to, from} {
		attr, _ := statAt(at.dir, at.name) // nil matches no file of the guest's
		answer.Entries = append(answer.Entries, &wire.VolumeEntry{Name: []byte(at.name), Attr: attr})
	}
	return nil
}

// list goes on from the file system's own position in the directory, so it keeps nothing between calls.
func list(found *os.File, call *wire.VolumeCall, answer *wire.VolumeAnswer) error {
	dir, err := reopen(found, unix.S_IFDIR, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer dir.Close()
	if _, err := unix.Seek(int(dir.Fd()), call.GetOffset(), io.SeekStart); err != nil {
		return err
	}
	var layout unix.Dirent
	var records []byte
	for buffer := make([]byte, 4096); len(answer.Entries) < int(min(max(call.GetSize(), 1), maxListed)); {
		if len(records) == 0 {
			size, err := unix.Getdents(int(dir.Fd()), buffer)
			if answer.Last = size == 0; err != nil || answer.Last {
				return err
			}
			records = buffer[:size]
		}
		size := binary.NativeEndian.Uint16(records[unsafe.Offsetof(layout.Reclen):])
		next := binary.NativeEndian.Uint64(records[unsafe.Offsetof(layout.Off):])
		name, _, _ := bytes.Cut(records[unsafe.Offsetof(layout.Name):size], []byte{0})
		records = records[size:]
		described := string(name)
		if described == ".." { // which may lie outside
			described = "."
		}
		if attr, err := statAt(dir, described); err == nil {
			answer.Entries = append(answer.Entries, &wire.VolumeEntry{Name: bytes.Clone(name), Next: int64(next), Attr: attr})
		}
	}
	return nil
}
