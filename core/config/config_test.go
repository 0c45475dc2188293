package config

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

// isolate hides the developer's own settings.
func isolate(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "FORKD_") {
			t.Setenv(name, "")
		}
	}
	t.Setenv("HOME", "/home/ada")
	t.Setenv("XDG_DATA_HOME", "")
}

func save(t *testing.T, name, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), name)
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func mustLoad(t *testing.T, file string, flags *pflag.FlagSet) Config {
	t.Helper()
	c, err := Load(file, flags)
	require.NoError(t, err)
	return c
}

func TestDefaults(t *testing.T) {
	isolate(t)
	assert.Equal(t, Config{
		Listen: "127.0.0.1:8889", DataDir: DefaultDataDir(), PluginDir: DefaultDataDir() + "/plugins",
		Hypervisor: "auto", Memory: "mmap", Storage: "auto", Network: "auto", LogLevel: "info", PoolSize: AutoPool, SpareVMMs: 16, CompactDepth: 32, PatchBytes: 32 << 20,
		ProxyDomain: "localhost", LeaseGraceSecs: 86400, JailFirstID: 1879048192,
		Cluster: Cluster{Listen: "127.0.0.1:8890", Namespace: "forkd", LeaseSecs: 40},
		Limits:  Limits{CacheBytes: 20 << 30, RequestBytes: 16 << 20, MessageBytes: 1 << 20, UploadBytes: 32 << 30, VolumeBytes: 64 << 30, VolumeOpenFiles: 1024, Children: 1000, VMMThreads: 512, OutputBytes: 16 << 20, ChildReserveBytes: 32 << 20, HostReserveBytes: 128 << 20, Queued: 10000, OpenCalls: 16384, AuditBytes: 64 << 20},
	}, mustLoad(t, "", nil))
}

func TestDefaultDataDirFollowsTheUser(t *testing.T) {
	isolate(t)
	assert.Equal(t, "/home/ada/.local/share/forkd", dataDirOf(1000))
	t.Setenv("XDG_DATA_HOME", "relative")
	assert.Equal(t, "/home/ada/.local/share/forkd", dataDirOf(1000))
	t.Setenv("XDG_DATA_HOME", "/data")
	assert.Equal(t, "/data/forkd", dataDirOf(1000))
	assert.Equal(t, "/var/lib/forkd", dataDirOf(0))
}

func TestFlagsBeatVariablesWhichBeatTheFile(t *testing.T) {
	isolate(t)
	t.Setenv("FORKD_CONFIG", save(t, "a.yaml", "data_dir: /file\nmemory: file\nstorage: file\nlimits: {children: 1, output_bytes: 1}"))
	t.Setenv("FORKD_DATA_DIR", "/variable")
	t.Setenv("FORKD_MEMORY", "variable")
	t.Setenv("FORKD_LIMITS_CHILDREN", "2")
	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	flags.String("data-dir", "", "")
	flags.String("storage", "not-given", "")
	flags.Bool("require-kvm", false, "")
	flags.StringArray("plugin-settings", nil, "")
	require.NoError(t, flags.Parse([]string{"--data-dir=/flag", "--plugin-settings=memory.m.k=a,b"}))

	c := mustLoad(t, "", flags)
	assert.Equal(t, "/flag", c.DataDir)
	assert.Equal(t, "/flag/plugins", c.PluginDir)
	assert.Equal(t, "variable", c.Memory)
	assert.Equal(t, "file", c.Storage)
	assert.Equal(t, 2, c.Limits.Children)
	assert.EqualValues(t, 1, c.Limits.OutputBytes)
	assert.Equal(t, []string{"memory.m.k=a,b"}, c.PluginSettings)
	assert.Nil(t, c.RequireKVM, "a flag that was not given sets nothing")

	require.NoError(t, flags.Set("require-kvm", "false"))
	assert.Equal(t, new(false), mustLoad(t, "", flags).RequireKVM)
	assert.Equal(t, "named", mustLoad(t, save(t, "b.yaml", "storage: named"), nil).Storage)
}

func TestWrongValueNamesItsOrigin(t *testing.T) {
	isolate(t)
	t.Setenv("FORKD_LOG_LEVEL", "loud")
	_, err := Load("", nil)
	assert.ErrorIs(t, err, errdefs.Invalid)
	assert.EqualError(t, err, `FORKD_LOG_LEVEL: log_level cannot be "loud": want debug, info, warn or error`)

	t.Setenv("FORKD_DATA_DIR", `"/a"`)
	_, err = Load("", nil)
	assert.ErrorContains(t, err, `FORKD_DATA_DIR: data_dir has quotes as part of its value`)
	t.Setenv("FORKD_DATA_DIR", "")

	flags := pflag.NewFlagSet("serve", pflag.ContinueOnError)
	flags.String("log-level", "", "")
	require.NoError(t, flags.Set("log-level", "quiet"))
	_, err = Load("", flags)
	assert.ErrorContains(t, err, `--log-level: log_level cannot be "quiet"`)
}

func TestPathsAreRelativeToWhereTheyWereGiven(t *testing.T) {
	isolate(t)
	file := save(t, "forkd.yaml", "data_dir: my data\nqemu: ~/bin/qemu\nagent: ../agent")
	workDir := t.TempDir()
	t.Chdir(workDir)
	t.Setenv("FORKD_FIRECRACKER", "bin/firecracker")
	c := mustLoad(t, file, nil)
	assert.Equal(t, filepath.Join(filepath.Dir(file), "my data"), c.DataDir)
	assert.Equal(t, filepath.Join(filepath.Dir(file), "..", "agent"), c.Agent)
	assert.Equal(t, "/home/ada/bin/qemu", c.QEMU)
	assert.Equal(t, filepath.Join(workDir, "bin/firecracker"), c.Firecracker)
}

func TestPluginSettingsKeepCaseAndCommas(t *testing.T) {
	isolate(t)
	want := map[string]string{"Pool.Name": "a,b=c", "empty": ""}
	c := mustLoad(t, save(t, "a.yaml", "plugin_settings:\n- storage.zfs.Pool.Name = a,b=c\n- storage.zfs.empty=\n- storage.zfs2.x=1"), nil)
	assert.Equal(t, want, c.SettingsFor("storage", "zfs"))
	assert.Empty(t, c.SettingsFor("memory", "zfs"))

	t.Setenv("FORKD_PLUGIN_SETTINGS", "storage.zfs.Pool.Name=a,b=c, storage.zfs.empty=\nstorage.zfs2.x=1")
	assert.Equal(t, want, mustLoad(t, "", nil).SettingsFor("storage", "zfs"))
}

func TestSamples(t *testing.T) {
	isolate(t)
	assert.Equal(t, mustLoad(t, "", nil), mustLoad(t, "../../configs/forkd.yaml", nil))

	server := mustLoad(t, "../../configs/server.toml", nil)
	assert.Equal(t, new(true), server.RequireKVM)
	assert.EqualValues(t, 64<<20, server.Limits.ChildReserveBytes)

	emulated := mustLoad(t, "../../configs/emulated.json", nil)
	assert.Equal(t, "qemu", emulated.Hypervisor)
	assert.Equal(t, "/home/ada/.cache/forkd-emulated", emulated.DataDir)
}
