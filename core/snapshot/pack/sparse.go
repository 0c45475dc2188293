package pack

import (
	"os"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/layer"
)

// pageCounter adds up the whole pages that rising extents touch, each page once.
type pageCounter struct{ bytes, end int64 }

func (c *pageCounter) add(extent layer.Extent) {
	start := max(c.end, extent.Offset/pageSize*pageSize)
	c.end = (extent.End() + pageSize - 1) / pageSize * pageSize
	c.bytes += c.end - start
}

// boundedFile is written in rising order. It holds an entry to the space that it declared, which is what was found free.
type boundedFile struct {
	file  *os.File
	name  string
	space int64
	used  pageCounter
}

func (f *boundedFile) WriteAt(data []byte, offset int64) (int, error) {
	f.used.add(layer.Extent{Offset: offset, Length: int64(len(data))})
	if f.used.bytes > f.space {
		return 0, errdefs.Invalid.Errorf("the pack's %s takes more space than the %d bytes that its header declares", f.name, f.space)
	}
	return f.file.WriteAt(data, offset)
}
