package image

import (
	"archive/tar"
	"bytes"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

const maxModuleBytes = 128 << 20

type module struct {
	name string
	code []byte
}

// moduleSet picks modules out of a kernel's archive, dependencies first.
type moduleSet struct {
	release string
	files   map[string]*io.SectionReader
	// settled holds the modules that are built in or already picked.
	settled map[string]bool
	picked  []module
}

// moduleName gives the kernel's own spelling of a module's name or file name.
func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return strings.ReplaceAll(name, "-", "_")
}

// loadOrder returns the named modules and all that they need, decompressed.
func (s *Store) loadOrder(ctx context.Context, k Kernel, names []string) ([]module, error) {
	if len(names) == 0 {
		return nil, nil
	}
	if !s.Has(k.Modules) {
		return nil, errdefs.NotFound.Errorf("the modules of kernel %s are not in the data directory: run `forkd setup`", k.Release)
	}
	archive, err := os.Open(s.Path(k.Modules))
	if err != nil {
		return nil, err
	}
	defer archive.Close()
	set := moduleSet{release: k.Release, files: map[string]*io.SectionReader{}, settled: map[string]bool{}}
	if err := set.index(archive); err != nil {
		return nil, fmt.Errorf("read the modules of kernel %s: %w", k.Release, err)
	}
	for _, name := range names {
		if err := set.pick(ctx, moduleName(name)); err != nil {
			return nil, err
		}
	}
	return set.picked, nil
}

func (m *moduleSet) index(archive *os.File) error {
	return tarutil.Each(archive, func(header *tar.Header, content io.Reader) error {
		switch {
		case header.Name == "modules.builtin":
			list, err := readAtMost(content, maxModuleBytes)
			for file := range strings.FieldsSeq(string(list)) {
				m.settled[moduleName(file)] = true
			}
			return err
		case strings.Contains(path.Base(header.Name), ".ko"):
			offset, err := archive.Seek(0, io.SeekCurrent)
			m.files[moduleName(header.Name)] = io.NewSectionReader(archive, offset, header.Size)
			return err
		}
		return nil
	})
}

func (m *moduleSet) pick(ctx context.Context, name string) error {
	if m.settled[name] {
		return nil
	}
	file, ok := m.files[name]
	if !ok {
		return errdefs.Invalid.Errorf("kernel %s has no module %q", m.release, name)
	}
	m.settled[name] = true
	code, needs, err := readModule(fsutil.Cancellable(ctx, file))
	if err != nil {
		return fmt.Errorf("read module %s of kernel %s: %w", name, m.release, err)
	}
	for _, need := range needs {
		if err := m.pick(ctx, moduleName(need)); err != nil {
			return fmt.Errorf("%w, which %s needs", err, name)
		}
	}
	m.picked = append(m.picked, module{name, code})
	return nil
}

func readModule(file io.Reader) (code []byte, needs []string, err error) {
	code, err = readAtMost(file, maxModuleBytes)
	if err == nil && !isELF(code) {
		code, err = decompress(code, maxModuleBytes)
	}
	if err != nil {
		return nil, nil, err
	}
	object, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return nil, nil, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return nil, nil, errors.New("it has no .modinfo section")
	}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		if list, ok := strings.CutPrefix(field, "depends="); ok && list != "" {
			needs = strings.Split(list, ",")
		}
	}
	return code, needs, err
}
