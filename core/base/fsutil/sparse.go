package fsutil

import (
	"bytes"
	"io"
)

const pageSize = 4096

var zeroPage [pageSize]byte

// SparseWriter fills a new file from Offset on, and leaves its pages of zeros as holes.
type SparseWriter struct {
	File   io.WriterAt
	Offset int64
}

func (w *SparseWriter) Write(data []byte) (int, error) {
	// run is where the bytes begin that are neither written nor skipped yet.
	for run, at := 0, 0; run < len(data); {
		next := min(len(data), at+pageSize-int((w.Offset+int64(at))%pageSize))
		if bytes.Equal(data[at:next], zeroPage[:next-at]) { // which also holds at the end of data
			if run < at {
				if _, err := w.File.WriteAt(data[run:at], w.Offset+int64(run)); err != nil {
					return 0, err
				}
			}
			run = next
		}
		at = next
	}
	w.Offset += int64(len(data))
	return len(data), nil
}
