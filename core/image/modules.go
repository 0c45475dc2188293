package image

import (
	"archive/tar"
	"bytes"
	"cmp"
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
	// needs are the modules that it depends on directly, and aliases the names by which the kernel asks for it.
	needs, aliases []string
}

// moduleSet picks modules out of a kernel's archive, dependencies first.
type moduleSet struct {
	release string
	files   map[string]moduleFile
	builtIn []string
	// settled holds the modules that are built in or already picked.
	settled map[string]bool
	picked  []module
}

// moduleFile is as the archive has it, compressed.
type moduleFile struct {
	path    string
	content *io.SectionReader
}

func (f moduleFile) open() io.Reader { return io.NewSectionReader(f.content, 0, f.content.Size()) }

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
	var picked []module
	err := s.withModules(k, func(set *moduleSet) (err error) {
		for _, name := range names {
			err = cmp.Or(err, set.pick(ctx, moduleName(name)))
		}
		picked = set.picked
		return err
	})
	return picked, err
}

func (s *Store) withModules(k Kernel, use func(*moduleSet) error) error {
	if !s.Has(k.Modules) {
		return errdefs.NotFound.Errorf("the modules of kernel %s are not in the data directory: run `forkd setup`", k.Release)
	}
	archive, err := os.Open(s.Path(k.Modules))
	if err != nil {
		return err
	}
	defer archive.Close()
	set := &moduleSet{release: k.Release, files: map[string]moduleFile{}, settled: map[string]bool{}}
	if err := set.index(archive); err != nil {
		return fmt.Errorf("read the modules of kernel %s: %w", k.Release, err)
	}
	return use(set)
}

func (m *moduleSet) index(archive *os.File) error {
	return tarutil.Each(archive, func(header *tar.Header, content io.Reader) error {
		switch {
		case header.Name == "modules.builtin":
			list, err := readAtMost(content, maxModuleBytes)
			for file := range strings.FieldsSeq(string(list)) {
				m.builtIn, m.settled[moduleName(file)] = append(m.builtIn, file), true
			}
			return err
		case strings.Contains(path.Base(header.Name), ".ko"):
			offset, err := archive.Seek(0, io.SeekCurrent)
			m.files[moduleName(header.Name)] = moduleFile{header.Name, io.NewSectionReader(archive, offset, header.Size)}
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
	found, err := readModule(name, fsutil.Cancellable(ctx, file.open()))
	if err != nil {
		return fmt.Errorf("read module %s of kernel %s: %w", name, m.release, err)
	}
	for _, need := range found.needs {
		if err := m.pick(ctx, need); err != nil {
			return fmt.Errorf("%w, which %s needs", err, name)
		}
	}
	m.picked = append(m.picked, found)
	return nil
}

func readModule(name string, file io.Reader) (found module, err error) {
	code, err := readAtMost(file, maxModuleBytes)
	if err == nil && !isELF(code) {
		code, err = decompress(code, maxModuleBytes)
	}
	if err != nil {
		return found, err
	}
	object, err := elf.NewFile(bytes.NewReader(code))
	if err != nil {
		return found, err
	}
	section := object.Section(".modinfo")
	if section == nil {
		return found, errors.New("it has no .modinfo section")
	}
	found = module{name: name, code: code}
	info, err := section.Data()
	for field := range strings.SplitSeq(string(info), "\x00") {
		switch key, value, _ := strings.Cut(field, "="); {
		case key == "depends" && value != "":
			found.needs = strings.Split(strings.ReplaceAll(value, "-", "_"), ",")
		case key == "alias":
			found.aliases = append(found.aliases, value)
		}
	}
	return found, err
}
