package layer

import (
	"errors"
	"os"
	"sort"
)

// Reader reads the content that some pieces make up, with zeros between them.
// It keeps their files open, and is safe for concurrent use.
type Reader struct {
	pieces []Piece
	files  map[string]*os.File
}

// NewReader takes pieces that are sorted and apart.
func NewReader(pieces []Piece) (*Reader, error) {
	r := &Reader{pieces: pieces, files: map[string]*os.File{}}
	for _, piece := range pieces {
		if r.files[piece.Path] == nil {
			file, err := os.Open(piece.Path)
			if err != nil {
				return nil, errors.Join(err, r.Close())
			}
			r.files[piece.Path] = file
		}
	}
	return r, nil
}

// ReadAt fills all of buffer: the content has no end.
func (r *Reader) ReadAt(buffer []byte, offset int64) (int, error) {
	end, filled := offset+int64(len(buffer)), offset
	first := sort.Search(len(r.pieces), func(i int) bool { return r.pieces[i].End() > offset })
	for _, piece := range r.pieces[first:] {
		if piece.Offset >= end {
			break
		}
		from, to := max(piece.Offset, offset), min(piece.End(), end)
		clear(buffer[filled-offset : from-offset])
		if _, err := r.files[piece.Path].ReadAt(buffer[from-offset:to-offset], from); err != nil {
			return 0, err
		}
		filled = to
	}
	clear(buffer[filled-offset:])
	return len(buffer), nil
}

// Close closes the files.
func (r *Reader) Close() error {
	var errs []error
	for _, file := range r.files {
		errs = append(errs, file.Close())
	}
	return errors.Join(errs...)
}
