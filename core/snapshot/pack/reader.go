package pack

import (
	"encoding/json"
	"io"

	"github.com/forkd/forkd/core/errdefs"
)

// Reader is a pack whose header has been read, and whose data has not.
type Reader struct {
	// Manifest matches its hash and is JSON. What it says is for the caller to check.
	Manifest json.RawMessage

	header  *header
	archive *archive
}

// Open reads and checks a pack's header and manifest, so that the caller can
// refuse the snapshot before its data is read. The caller closes the result.
func Open(source io.Reader) (*Reader, error) {
	archive, err := openArchive(source)
	if err != nil {
		return nil, err
	}
	r := &Reader{archive: archive}
	if r.header, err = archive.readHeader(); err == nil {
		err = r.readManifest()
	}
	if err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (r *Reader) readManifest() error {
	r.Manifest = make([]byte, r.header.Manifest.Size)
	if err := r.archive.entry(manifestName, r.header.Manifest, func() error { return r.archive.fill(r.Manifest) }); err != nil {
		return err
	}
	if !json.Valid(r.Manifest) {
		return errdefs.Invalid.Errorf("the pack's manifest is not JSON")
	}
	return nil
}

// Close frees the decoder. It does not close the source.
func (r *Reader) Close() { r.archive.decoder.Close() }
