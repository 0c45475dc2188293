package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/base/tarutil"
)

// ModuleTreeEnd is the last file of a module tree, so a guest that has it has all.
const ModuleTreeEnd = "modules.dep"

// usableModule leaves out the drivers of hardware, which no guest has.
var usableModule = regexp.MustCompile(`^kernel/(block|crypto|fs|lib|net|arch/x86/crypto|drivers/(block|md|vhost|virtio|net/(bonding|ipvlan|ppp|slip|team|vxlan|wireguard)))/|^kernel/drivers/net/[^/]+$`)

// moduleTreeLayout must change whenever the same modules should give another tree.
const moduleTreeLayout = "1"

func moduleTreeRecord(k Kernel) string {
	return recordName("modules", moduleTreeLayout, string(k.Modules))
}

// ModuleTree returns a tar of what a guest has as /lib/modules/RELEASE: the modules that it can use, and the indexes that depmod would write.
func (s *Store) ModuleTree(ctx context.Context, k Kernel) (Digest, error) {
	if digest := s.readRecord(moduleTreeRecord(k)).ModuleTree; digest != "" {
		return digest, nil
	}
	digest, err := s.putWritten(ctx, func(file *os.File) error {
		return s.withModules(k, func(set *moduleSet) error { return set.writeTree(ctx, file) })
	})
	if err != nil {
		return "", err
	}
	return digest, s.writeRecord(moduleTreeRecord(k), record{ModuleTree: digest})
}

func (m *moduleSet) writeTree(ctx context.Context, w io.Writer) (err error) {
	for _, name := range slices.Sorted(maps.Keys(m.files)) {
		if usableModule.MatchString(m.files[name].path) {
			err = cmp.Or(err, m.pick(ctx, name))
		}
	}
	out := tar.NewWriter(w)
	add := func(name string, size int64, content io.Reader) {
		err = cmp.Or(err, tarutil.Write(out, &tar.Header{Name: name, Size: size, Mode: 0o644}, content))
	}
	for _, picked := range m.picked {
		file := m.files[picked.name]
		add(file.path, file.content.Size(), file.open())
	}
	indexes := m.indexes()
	for _, name := range append(slices.DeleteFunc(slices.Sorted(maps.Keys(indexes)), func(name string) bool { return name == ModuleTreeEnd }), ModuleTreeEnd) {
		add(name, int64(len(indexes[name])), bytes.NewReader(indexes[name]))
	}
	return cmp.Or(err, out.Close())
}

// indexes returns them by file name: as text for the agent and BusyBox, and in binary for kmod.
func (m *moduleSet) indexes() map[string][]byte {
	var dependencies, aliases, order []byte
	var byName, byAlias, builtIn kmodIndex
	// Each list has all that a module needs, the last to load first.
	needed := map[string][]string{}
	for _, picked := range m.picked {
		var all []string
		for _, need := range picked.needs {
			if file, isModule := m.files[need]; isModule {
				all = slices.Concat([]string{file.path}, needed[need], all)
			}
		}
		for i, file := range all {
			if !slices.Contains(all[i+1:], file) {
				needed[picked.name] = append(needed[picked.name], file)
			}
		}
		file := m.files[picked.name].path
		line := strings.Join(append([]string{file + ":"}, needed[picked.name]...), " ")
		byName.add(picked.name, line)
		dependencies, order = fmt.Appendln(dependencies, line), fmt.Appendln(order, strings.TrimSuffix(file, path.Ext(file)))
		for _, alias := range picked.aliases {
			byAlias.add(strings.ReplaceAll(alias, "-", "_"), picked.name)
			aliases = fmt.Appendln(aliases, "alias", alias, picked.name)
		}
	}
	for _, file := range m.builtIn {
		builtIn.add(moduleName(file), "")
	}
	return map[string][]byte{
		ModuleTreeEnd: dependencies, "modules.alias": aliases, "modules.order": order, "modules.builtin": []byte(strings.Join(m.builtIn, "\n") + "\n"),
		"modules.dep.bin": byName.encode(), "modules.alias.bin": byAlias.encode(), "modules.builtin.bin": builtIn.encode(),
		"modules.symbols.bin": new(kmodIndex).encode(), "modules.builtin.alias.bin": new(kmodIndex).encode(),
	}
}
