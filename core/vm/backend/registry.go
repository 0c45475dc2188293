package backend

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
)

// Auto as a backend's name takes the best built-in one that works.
const Auto = "auto"

// Builtin is a backend that ships with forkd.
type Builtin struct {
	Kind, Name string
	Command    []string
	// Settings are defaults, which the configuration's own override.
	Settings map[string]string
}

// Registry finds backends by name: the built-in ones, then those in the plugin directory.
type Registry struct {
	Config config.Config
	// Builtins are in the order in which Auto prefers them.
	Builtins []Builtin
	// Cgroup is as in plugin.Spec.
	Cgroup string
}

// candidates returns the backends to try for a configured name.
func (r Registry) candidates(kind, name string) ([]plugin.Spec, error) {
	prefix := "forkd-plugin-" + kind + "-"
	known := slices.DeleteFunc(slices.Clone(r.Builtins), func(b Builtin) bool { return b.Kind != kind })
	builtins := len(known)
	installed, _ := filepath.Glob(filepath.Join(escapeGlob(r.Config.PluginDir), prefix+"*"))
	for _, path := range installed {
		known = append(known, Builtin{Name: strings.TrimPrefix(filepath.Base(path), prefix), Command: []string{path}})
	}

	var specs []plugin.Spec
	names := []string{Auto}
	for i, backend := range known {
		names = append(names, backend.Name)
		if (name == Auto && i < builtins) || (name == backend.Name && len(specs) == 0) {
			settings := map[string]string{}
			maps.Copy(settings, backend.Settings)
			maps.Copy(settings, r.Config.SettingsFor(kind, backend.Name))
			specs = append(specs, plugin.Spec{Name: backend.Name, Command: backend.Command, DataDir: r.Config.DataDir, Settings: settings, Cgroup: r.Cgroup})
		}
	}
	if len(specs) == 0 {
		return nil, errdefs.Invalid.Errorf("unknown %s backend %q: choose one of %s, or install %s",
			kind, name, strings.Join(names, ", "), filepath.Join(r.Config.PluginDir, prefix+name))
	}
	return specs, nil
}

var escapeGlob = strings.NewReplacer(`\`, `\\`, `*`, `\*`, `?`, `\?`, `[`, `\[`).Replace

// Check fails if the configuration names a backend that does not exist. It starts nothing.
func (r Registry) Check() error {
	for kind, name := range r.configured() {
		if _, err := r.candidates(kind, name); err != nil {
			return err
		}
	}
	return nil
}

func (r Registry) configured() Names {
	return Names{"hypervisor": r.Config.Hypervisor, "memory": r.Config.Memory, "storage": r.Config.Storage, "network": r.Config.Network}
}
