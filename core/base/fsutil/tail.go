package fsutil

import (
	"io"
	"os"
)

// ReadTail returns a file from an offset on, but no more than its last limit bytes, and the offset of its end.
// An offset past the end is from an earlier file of that name, and counts as 0.
func ReadTail(path string, offset, limit int64) (tail []byte, end int64, err error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, 0, err
	}
	defer file.Close()
	if end, err = file.Seek(0, io.SeekEnd); offset > end {
		offset = 0
	}
	if offset = max(offset, end-limit); err == nil {
		tail, err = io.ReadAll(io.NewSectionReader(file, offset, end-offset))
	}
	return tail, end, err
}
