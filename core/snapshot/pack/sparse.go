package pack

import (
	"bytes"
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

// sparseWriter fills a new file in rising order. It leaves zeros as holes, and
// holds the entry to the space that it declared, which is what was found free.
type sparseWriter struct {
	file   *os.File
	name   string
	space  int64
	offset int64
	used   pageCounter
}

var zeroPage [pageSize]byte

func (w *sparseWriter) Write(data []byte) (int, error) {
	// run is where the bytes begin that are neither written nor skipped yet.
	run := 0
	for at := 0; at < len(data); {
		next := min(len(data), at+pageSize-int((w.offset+int64(at))%pageSize))
		if bytes.Equal(data[at:next], zeroPage[:next-at]) {
			if err := w.store(data[run:at], w.offset+int64(run)); err != nil {
				return 0, err
			}
			run = next
		}
		at = next
	}
	if err := w.store(data[run:], w.offset+int64(run)); err != nil {
		return 0, err
	}
	w.offset += int64(len(data))
	return len(data), nil
}

func (w *sparseWriter) store(data []byte, offset int64) error {
	if len(data) == 0 {
		return nil
	}
	w.used.add(layer.Extent{Offset: offset, Length: int64(len(data))})
	if w.used.bytes > w.space {
		return errdefs.Invalid.Errorf("the pack's %s takes more space than the %d bytes that its header declares", w.name, w.space)
	}
	_, err := w.file.WriteAt(data, offset)
	return err
}
