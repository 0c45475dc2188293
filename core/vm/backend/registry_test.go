package backend

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
)

// listedRegistry has backends that are only ever looked up. Its directory's name must not be taken for a pattern.
func listedRegistry(t *testing.T, installed ...string) Registry {
	t.Helper()
	dir := filepath.Join(t.TempDir(), `plug[ins] *?\`)
	require.NoError(t, os.Mkdir(dir, 0o700))
	for _, name := range installed {
		require.NoError(t, os.WriteFile(filepath.Join(dir, "forkd-plugin-"+name), nil, 0o700))
	}
	return Registry{
		Config: config.Config{PluginDir: dir, DataDir: "data", Hypervisor: Auto, Memory: Auto, Storage: Auto, Network: Auto},
		Builtins: []Builtin{
			{Kind: "memory", Name: "fast", Command: []string{"built-in"}, Settings: map[string]string{"a": "1", "b": "1"}},
			{Kind: "hypervisor", Name: "vmm"}, {Kind: "memory", Name: "plain"}, {Kind: "storage", Name: "files"}, {Kind: "network", Name: "none"},
		},
	}
}

func TestAutoTriesOnlyBuiltinsInTheirOrder(t *testing.T) {
	specs, err := listedRegistry(t, "memory-extra").candidates("memory", Auto)
	require.NoError(t, err)
	require.Len(t, specs, 2)
	assert.Equal(t, []string{"fast", "plain"}, []string{specs[0].Name, specs[1].Name})
}

func TestAPluginIsFoundInTheDirectoryByKindAndName(t *testing.T) {
	r := listedRegistry(t, "memory-my-own")
	specs, err := r.candidates("memory", "my-own")
	require.NoError(t, err)
	require.Len(t, specs, 1)
	assert.Equal(t, []string{filepath.Join(r.Config.PluginDir, "forkd-plugin-memory-my-own")}, specs[0].Command)
	_, err = r.candidates("storage", "my-own")
	assert.ErrorIs(t, err, errdefs.Invalid)
}

func TestABuiltinKeepsItsNameAndTakesConfiguredSettings(t *testing.T) {
	r := listedRegistry(t, "memory-fast")
	r.Config.PluginSettings = []string{"memory.fast.b=2", "memory.plain.c=3", "storage.fast.d=4"}
	specs, err := r.candidates("memory", "fast")
	require.NoError(t, err)
	assert.Equal(t, []plugin.Spec{{Name: "fast", Command: []string{"built-in"}, DataDir: "data", Settings: map[string]string{"a": "1", "b": "2"}}}, specs)
	assert.Equal(t, "1", r.Builtins[0].Settings["b"], "the defaults are shared")
}

func TestAnUnknownNameListsTheChoices(t *testing.T) {
	r := listedRegistry(t, "memory-extra", "storage-other")
	require.NoError(t, r.Check())
	r.Config.Memory = "fats"
	err := r.Check()
	require.ErrorIs(t, err, errdefs.Invalid)
	assert.ErrorContains(t, err, `unknown memory backend "fats": choose one of auto, fast, plain, extra, or install `+
		filepath.Join(r.Config.PluginDir, "forkd-plugin-memory-fats"))
}
