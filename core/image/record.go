package image

import (
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/forkd/forkd/core/base/fsutil"
)

// recordFormat is also part of every record's name, so programs with different
// formats never read each other's records.
const recordFormat = 1

// record says which blobs one recipe produced. One of its results is set.
type record struct {
	Format     int     `json:"format"`
	Kernel     *Kernel `json:"kernel,omitempty"`
	Image      *Image  `json:"image,omitempty"`
	Initramfs  Digest  `json:"initramfs,omitempty"`
	ModuleTree Digest  `json:"module_tree,omitempty"`
	// Stocked has the extra packages of an image that is kept for later, and Suite its release unless that is the default.
	Stocked []string `json:"stocked,omitempty"`
	Suite   string   `json:"suite,omitempty"`
}

func (r record) blobs() []Digest {
	switch {
	case r.Kernel != nil:
		return []Digest{r.Kernel.ELF, r.Kernel.BzImage, r.Kernel.Modules}
	case r.Image != nil:
		return []Digest{r.Image.Root}
	}
	return []Digest{cmp.Or(r.Initramfs, r.ModuleTree)}
}

// recordName changes whenever an input does, which is what causes a rebuild.
func recordName(kind string, inputs ...string) string {
	sum := sha256.Sum256(fmt.Appendf(nil, "%d %q", recordFormat, inputs))
	return fmt.Sprintf("%s-%x.json", kind, sum[:12])
}

// readRecord returns the empty record unless the named one and all its blobs
// are there. Whatever is wrong with a record, building again fixes it.
func (s *Store) readRecord(name string) record {
	var r record
	if fsutil.ReadJSON(filepath.Join(s.assets, name), &r) != nil || r.Format != recordFormat || slices.ContainsFunc(r.blobs(), func(d Digest) bool { return !s.Has(d) }) {
		return record{}
	}
	return r
}

func (s *Store) writeRecord(name string, r record) error {
	lock, err := s.lockForWriting()
	if err != nil {
		return err
	}
	defer lock.Close()
	r.Format = recordFormat
	data, err := json.MarshalIndent(r, "", "  ")
	if err != nil {
		return err
	}
	return fsutil.WriteFile(filepath.Join(s.assets, name), append(data, '\n'), 0o644)
}
