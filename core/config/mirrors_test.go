package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRegistryMirrors(t *testing.T) {
	isolate(t)
	want := map[string]string{"docker.io": "https://Mirror.example/hub", "ghcr.io": "10.0.0.1:5000"}
	for name, text := range map[string]string{
		"a.yaml": "registry_mirrors:\n  docker.io: https://Mirror.example/hub\n  ghcr.io: 10.0.0.1:5000",
		"b.yaml": "registry_mirrors: [docker.io=https://Mirror.example/hub, ghcr.io=10.0.0.1:5000]",
		"a.toml": "[registry_mirrors]\n'docker.io' = 'https://Mirror.example/hub'\n'ghcr.io' = '10.0.0.1:5000'",
		"b.toml": "[registry_mirrors]\ndocker.io = 'https://Mirror.example/hub'\nghcr.io = '10.0.0.1:5000'",
	} {
		assert.Equal(t, want, mustLoad(t, save(t, name, text), nil).RegistryMirrors, name)
	}
	t.Setenv("FORKD_REGISTRY_MIRRORS", "docker.io=https://Mirror.example/hub, ghcr.io=10.0.0.1:5000")
	assert.Equal(t, want, mustLoad(t, "", nil).RegistryMirrors)

	for _, wrong := range []string{"https://mirror.example", "docker.io=https://ada:hunter2@mirror.example", "docker.io=ada:hunter2@mirror.example", "a=b,a=c"} {
		t.Setenv("FORKD_REGISTRY_MIRRORS", wrong)
		if _, err := Load("", nil); assert.ErrorContains(t, err, "registry_mirrors") {
			assert.NotContains(t, err.Error(), "hunter2")
		}
	}
}
