package secret

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

const value = "sk-5fd1c0ffee"

var (
	hosts = []string{"api.example"}
	given = map[string]Plain{"KEY": {Value: value, Hosts: hosts}}
)

func TestOnlyItsVaultOpensASecret(t *testing.T) {
	dir := t.TempDir()
	_, err := NewVault(dir).Seal(nil)
	require.NoError(t, err)
	require.NoFileExists(t, filepath.Join(dir, keyFile))

	set, err := NewVault(dir).Seal(given)
	require.NoError(t, err)
	info, err := os.Stat(filepath.Join(dir, keyFile))
	require.NoError(t, err)
	assert.Equal(t, os.FileMode(0o600), info.Mode())
	assert.NotContains(t, string(set["KEY"].Value), value)

	stored, err := json.Marshal(set)
	require.NoError(t, err)
	var loaded Set
	require.NoError(t, json.Unmarshal(stored, &loaded))
	secrets, _, err := NewVault(dir).Open(loaded)
	require.NoError(t, err)
	assert.Equal(t, value, secrets[0].GetValue())

	_, _, err = NewVault(dir).Open(Set{"KEY": {Value: set["KEY"].Value, Hosts: []string{"other.example"}}})
	assert.ErrorIs(t, err, errdefs.Conflict)
	other := NewVault(t.TempDir())
	_, _, err = other.Open(set)
	assert.ErrorContains(t, err, "put that file back")
	_, err = other.Seal(given)
	require.NoError(t, err)
	_, _, err = other.Open(set)
	assert.ErrorContains(t, err, "put that file back")
}

func TestADamagedKeyFileIsLeftAlone(t *testing.T) {
	for content, cause := range map[string]string{"{": "is damaged", `{"format":1}`: "is damaged", `{"format":2}`: "upgrade forkd"} {
		path := filepath.Join(t.TempDir(), keyFile)
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		_, err := NewVault(filepath.Dir(path)).Seal(given)
		assert.ErrorContains(t, err, cause)
		kept, _ := os.ReadFile(path)
		assert.Equal(t, content, string(kept))
	}
}

func TestBadSecretsAreRefusedUnquoted(t *testing.T) {
	for cause, secrets := range map[string]map[string]Plain{
		`"KEY=…" is not a variable's name`:  {"KEY=" + value: {Value: value, Hosts: hosts}},
		"secrets.KEY: its value is missing": {"KEY": {Value: "", Hosts: hosts}},
		"a line break":                      {"KEY": {Value: value + "\r\nHost: b", Hosts: hosts}},
		"a space at one end":                {"KEY": {Value: value + " ", Hosts: hosts}},
		"limit of 8192 bytes":               {"KEY": {Value: strings.Repeat(value, 1000), Hosts: hosts}},
		"from 1 to 64 hosts":                {"KEY": {Value: value, Hosts: nil}},
		`"https://a.example" is a URL`:      {"KEY": {Value: value, Hosts: []string{"https://a.example"}}},
		`"203.0.113.1" is an address`:       {"KEY": {Value: value, Hosts: []string{"203.0.113.1"}}},
		"entry 2 is not a host name":        {"KEY": {Value: value, Hosts: []string{"a.example", "https://" + value + "@a.example"}}},
		"is not the name of a header":       {"KEY": {Value: value, Hosts: hosts, Header: "a: b"}},
	} {
		_, err := NewVault(t.TempDir()).Seal(secrets)
		require.ErrorIs(t, err, errdefs.Invalid)
		assert.ErrorContains(t, err, cause)
		assert.NotContains(t, err.Error(), value)
	}
}

func TestEnv(t *testing.T) {
	base := []string{"KEY=old", "SSL_CERT_FILE=/own.pem"}
	assert.Equal(t, base, Set{}.Env(base))
	env := Set{"KEY": {}}.Env(base)
	assert.Equal(t, Placeholder("KEY"), lookup(env, "KEY"))
	assert.Equal(t, "/own.pem", lookup(env, "SSL_CERT_FILE"))
	assert.Equal(t, mainBundle, lookup(env, "NODE_EXTRA_CA_CERTS"))
}

func TestAKeyOfFormatOneOpensWhatItSealed(t *testing.T) {
	const (
		key    = `{"format":1,"values":"AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=","authority_cert":"its certificate","authority_key":"its key"}`
		sealed = `{"KEY":{"sealed":"pEOw0bh1LU7d6B3zx7hH9Nf7DRC3T3TvOidJnoF7r4AbWInZffKhRmw=","hosts":["api.example"]}}`
	)
	dir, set := t.TempDir(), Set{}
	require.NoError(t, os.WriteFile(filepath.Join(dir, keyFile), []byte(key), 0o600))
	require.NoError(t, json.Unmarshal([]byte(sealed), &set))
	secrets, authority, err := NewVault(dir).Open(set)
	require.NoError(t, err)
	assert.Equal(t, []string{value, "its certificate", "its key"}, []string{secrets[0].GetValue(), string(authority.GetCertPem()), string(authority.GetKeyPem())})
}
