package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// The kernel runs this name of the agent when it needs a module, since an image need not have kmod.
const modprobeName = "modprobe"

// Opening one of these loads its driver, so the node must be there before the driver is.
var onDemandDevices = []struct {
	path        string
	minor, mode uint32
}{{"/dev/net/tun", 200, 0o666}, {"/dev/loop-control", 237, 0o660}, {"/dev/mapper/control", 236, 0o600}, {"/dev/autofs", 235, 0o644}}

func kernelRelease() string {
	var system unix.Utsname
	_ = unix.Uname(&system) // it fails only for a bad address
	return unix.ByteSliceToString(system.Release[:])
}

// offerModules lets the kernel and the image's own tools find the modules. It loads none.
func offerModules() error {
	const miscMajor = 10
	helper := path.Join(path.Dir(wire.CommandPath), modprobeName)
	errs := []error{os.Symlink(wire.CommandPath, helper), writeSetting("/proc/sys/kernel", "modprobe", helper)}
	for _, device := range onDemandDevices {
		errs = append(errs, os.MkdirAll(path.Dir(device.path), 0o755))
		if unix.Mknod(device.path, unix.S_IFCHR, int(unix.Mkdev(miscMajor, device.minor))) == nil { // or its driver is loaded
			errs = append(errs, unix.Chmod(device.path, device.mode))
		}
	}
	// Without /lib there is no tool to look, and a later layer of the image may make it a link.
	_ = os.Mkdir("/lib/modules", 0o755)
	_ = os.Symlink(path.Join(wire.ModulesDir, kernelRelease()), path.Join("/lib/modules", kernelRelease()))
	return errors.Join(errs...)
}

// modprobe loads the modules that have a name or an alias.
func modprobe(wanted string) error {
	dir := path.Join(wire.ModulesDir, kernelRelease())
	files, err := modulesFor(os.DirFS(dir), wanted)
	for _, file := range files {
		if _, absent := os.Stat("/sys/module/" + moduleName(file) + "/initstate"); absent != nil {
			err = errors.Join(err, insertModule(path.Join(dir, file)))
		}
	}
	return err
}

func underscored(name string) string { return strings.ReplaceAll(name, "-", "_") }

func moduleName(file string) string {
	name, _, _ := strings.Cut(path.Base(file), ".ko")
	return underscored(name)
}

// modulesFor returns the files to load, in order.
func modulesFor(tree fs.FS, wanted string) (files []string, err error) {
	aliases, aliasesErr := fs.ReadFile(tree, "modules.alias")
	dependencies, err := fs.ReadFile(tree, "modules.dep")
	if err := errors.Join(err, aliasesErr); err != nil {
		return nil, err
	}
	names := []string{underscored(wanted)}
	for line := range strings.Lines(string(aliases)) {
		pattern, name, _ := strings.Cut(strings.TrimPrefix(line, "alias "), " ")
		if matches, _ := path.Match(pattern, wanted); matches {
			names = append(names, strings.TrimSpace(name))
		}
	}
	for line := range strings.Lines(string(dependencies)) {
		if file, needs, _ := strings.Cut(line, ":"); slices.Contains(names, moduleName(file)) {
			chain := append([]string{file}, strings.Fields(needs)...)
			slices.Reverse(chain)
			files = append(files, chain...)
		}
	}
	if len(files) == 0 {
		return nil, fmt.Errorf("no module is named %q", wanted)
	}
	return files, nil
}

func insertModule(name string) error {
	file, err := os.Open(name)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := unix.FinitModule(int(file.Fd()), "", unix.MODULE_INIT_COMPRESSED_FILE); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}
