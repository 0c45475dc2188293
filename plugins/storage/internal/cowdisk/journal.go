package cowdisk

import (
	"encoding/binary"
	"hash/fnv"
	"os"
	"slices"
	"sync"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/layer"
)

// An entry is two little-endian int64: an extent, or one of the marks and its value.
const (
	entrySize = 16
	// bootMark comes first, and says in which life of the host the entries were written.
	bootMark = -1
	// syncMark says that the data of so many entries is durable.
	syncMark = -2
)

// thisBoot is 0 if the host does not tell.
var thisBoot = sync.OnceValue(func() int64 {
	id, err := host.BootID()
	if err != nil {
		return 0
	}
	hash := fnv.New64a()
	hash.Write(id)
	return int64(hash.Sum64())
})

// journal lists the blocks that an overlay holds. Holes could not: file systems make and fill them at will.
type journal struct {
	file    *os.File
	entries int64
}

func createJournal(path string) (*journal, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_TRUNC, 0o600)
	if err != nil {
		return nil, err
	}
	j := &journal{file: file}
	if err := j.append(bootMark, thisBoot()); err != nil {
		file.Close()
		return nil, err
	}
	return j, nil
}

func (j *journal) append(first, second int64) error {
	var entry [entrySize]byte
	binary.LittleEndian.PutUint64(entry[:], uint64(first))
	binary.LittleEndian.PutUint64(entry[8:], uint64(second))
	if _, err := j.file.WriteAt(entry[:], j.entries*entrySize); err != nil {
		return err
	}
	j.entries++
	return nil
}

// openJournal also returns the extents whose data can be trusted, and whether some of that is not yet durable.
//
// While the host stays up, its page cache has the data of every entry. After a
// crash an entry may have outlived its data, and would hide what lies beneath with zeros.
func openJournal(path string, size int64) (j *journal, extents []layer.Extent, unsynced bool, err error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, nil, false, err
	}
	var entries []layer.Extent
	var synced int64
	sameBoot := false
	for raw := range slices.Chunk(content[:len(content)/entrySize*entrySize], entrySize) {
		first, second := int64(binary.LittleEndian.Uint64(raw)), int64(binary.LittleEndian.Uint64(raw[8:]))
		switch first {
		case bootMark:
			sameBoot = second != 0 && second == thisBoot()
		case syncMark:
			synced = max(synced, min(second, int64(len(entries))))
		}
		entries = append(entries, layer.Extent{Offset: first, Length: second})
	}
	for i, entry := range entries {
		if entry.Offset >= 0 && entry.Length > 0 && entry.Length <= size-entry.Offset && (sameBoot || int64(i) < synced) {
			extents = append(extents, entry)
		}
	}
	file, err := os.OpenFile(path, os.O_RDWR, 0)
	return &journal{file: file, entries: int64(len(entries))}, extents, sameBoot, err
}
