package e2e

import (
	"crypto/rand"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/testenv"
)

const (
	placeholder = "forkd-API_KEY-placeholder"
	curlWithKey = `curl -sS -H "Authorization: Bearer $API_KEY" `
)

func apiKey(value string) map[string]api.Secret {
	return map[string]api.Secret{"API_KEY": {Value: value, Hosts: []string{"api.example.com", "forged.example.com"}}}
}

// secretScene is what the cases of TestSecrets share.
type secretScene struct {
	box
	world *internet
	hosts *secretHosts
	// planted is given as an ordinary variable and label, to show that a search finds what is there.
	value, planted string
}

func TestSecrets(t *testing.T) {
	testenv.NotInLab(t)
	for _, backend := range []string{"netns", "user"} {
		t.Run(backend, func(t *testing.T) {
			if testenv.All() {
				testenv.WithoutRaceDetector(t) // for the pack
			}
			s := secretScene{world: newInternet(t), value: "sk-" + rand.Text(), planted: "sk-" + rand.Text()}
			s.hosts = newSecretHosts(t, s.world)
			s.box = s.world.daemon(t, "FORKD_NETWORK="+backend, "SSL_CERT_FILE="+s.hosts.roots).spawnFrom(t, "python", api.ChildOptions{
				Network: new(allowing("*.example.com:443")), Secrets: apiKey(s.value),
				Env: map[string]string{"PLANTED": s.planted}, Labels: map[string]string{"planted": s.planted},
			})[0]
			t.Run("only its host gets the value", s.recipients)
			t.Run("an echo is hidden, though split or compressed", s.echoes)
			t.Run("a reply streams, until the value changes", s.stream)
			if backend != "netns" && !isSoak() { // the rest has little to do with the backend
				return
			}
			t.Run("git, pip and Python", s.programs)
			t.Run("forks inherit it, and snapshots do not", s.descendants)
			t.Run("it is given later, and kept", s.life)
			t.Run("the value is nowhere", s.nowhere)
		})
	}
}

func (s secretScene) requireUses(t *testing.T, b box, value string) {
	t.Helper()
	require.Equal(t, "welcome", b.sh(t, curlWithKey+"https://api.example.com/"))
	require.Equal(t, "api "+value, s.hosts.take())
}

func (b box) setSecrets(t testing.TB, secrets map[string]api.Secret) {
	t.Helper()
	_, err := b.daemon.Update(within(t), b.ID, api.SandboxPatch{Secrets: secrets})
	require.NoError(t, err)
}

func (s secretScene) recipients(t *testing.T) {
	require.Equal(t, map[string]api.SecretUse{"API_KEY": {Hosts: apiKey("")["API_KEY"].Hosts}}, s.Secrets)
	roots, err := os.ReadFile(s.hosts.roots)
	require.NoError(t, err)
	// The other host is checked against its own certificate alone, so its connection was not opened up.
	shown := s.execWith(t, api.ExecRequest{Stdin: string(roots), Args: shell("cat >/tmp/roots.pem\n" +
		curlWithKey + "-i https://api.example.com/echo https://forged.example.com/\n" +
		curlWithKey + "--cacert /tmp/roots.pem https://other.example.com/")})
	require.Empty(t, shown.Stderr)
	require.Equal(t, "api "+s.value+", other "+placeholder, s.hosts.take())
	require.Regexp(t, `(?s)X-Echo: `+placeholder+`.*bad key: \*+HTTP/1.1 502.*nothing was sent to forged.example.com.*welcome`, shown.Stdout)
}

func (s secretScene) echoes(t *testing.T) {
	hidden := strings.Repeat("*", len(s.value))
	s.eval(t, `
import gzip, http.client, os
def get(path):
    conn = http.client.HTTPSConnection("api.example.com")
    conn.request("GET", path, headers={"Authorization": os.environ["API_KEY"]})
    return conn.getresponse()
def text(reply):
    return (gzip.decompress if reply.getheader("Content-Encoding") else bytes)(reply.read()).decode()`)
	require.Equal(t, "b'key: '", s.eval(t, `reply = get("/split"); reply.read(5)`))
	s.hosts.proceed <- struct{}{}
	assert.Equal(t, "'"+hidden+"'", s.eval(t, "text(reply)"))
	assert.Equal(t, "'key: "+hidden+"'", s.eval(t, `text(get("/gzip"))`))
	assert.Equal(t, "502", s.eval(t, `get("/unknown").status`))
	require.Equal(t, "api "+s.value, s.hosts.take())
}

func (s secretScene) stream(t *testing.T) {
	s.eval(t, `
import http.client, os
conn = http.client.HTTPSConnection("api.example.com")
def begin():
    global reply
    conn.request("GET", "/stream", headers={"Authorization": os.environ["API_KEY"]})
    reply = conn.getresponse()
    return reply.read(5)`)
	require.Equal(t, "b'first'", s.eval(t, "begin()"))
	s.setPolicy(t, allowing("*.example.com"))
	s.hosts.proceed <- struct{}{}
	require.Equal(t, "(b'second', b'first')", s.eval(t, "reply.read(), begin()"))
	require.Equal(t, "api "+s.value, s.hosts.take())

	s.setSecrets(t, apiKey("a-next-value"))
	require.NotNil(t, s.tryEval(t, "reply.read()").Error)
	require.Equal(t, "b'first'", s.eval(t, "conn.close(); begin()"))
	require.Equal(t, "api a-next-value", s.hosts.take())
	s.setSecrets(t, apiKey(s.value))
}

func (s secretScene) programs(t *testing.T) {
	for script, shown := range map[string]string{
		`git ls-remote "https://git:$API_KEY@api.example.com/repo.git"`:                           "refs/heads/main",
		`pip index versions private --index-url "https://token:$API_KEY@api.example.com/simple/"`: "private (1.0)",
	} {
		require.Contains(t, s.execWith(t, api.ExecRequest{Args: shell(script + " 2>&1"), User: "user"}).Stdout, shown)
		require.Equal(t, "api "+s.value, s.hosts.take(), script)
	}
	calls := []string{`
import os, ssl, urllib.request
url, headers = "https://api.example.com/", {"Authorization": os.environ["API_KEY"]}
strict = ssl.create_default_context()
strict.verify_flags |= ssl.VERIFY_X509_STRICT
urllib.request.urlopen(urllib.request.Request(url, headers=headers), context=strict).status`}
	if testenv.All() {
		calls = append(calls, "from pip._vendor import requests; requests.get(url, headers=headers).status_code")
	}
	// This httpx comes with roots of its own, as any from PyPI does.
	if wheels, _ := filepath.Glob(os.Getenv("FORKD_TEST_WHEELHOUSE") + "/*-none-any.whl"); testenv.All() && len(wheels) > 0 {
		for _, wheel := range wheels {
			if regexp.MustCompile(`^(httpx|httpcore|h11|certifi|idna)-`).MatchString(filepath.Base(wheel)) {
				content, err := os.ReadFile(wheel)
				require.NoError(t, err)
				require.NoError(t, s.daemon.Files(s.ID, "").Write(within(t), "/wheels/"+filepath.Base(wheel), 0o644, strings.NewReader(string(content))))
			}
		}
		calls = append(calls, `import glob, sys; sys.path += glob.glob("/wheels/*"); import httpx; httpx.get(url, headers=headers).status_code`)
	}
	for _, call := range calls {
		require.Equal(t, "200", s.eval(t, call))
		require.Equal(t, "api "+s.value, s.hosts.take(), call)
	}
}

func (s secretScene) descendants(t *testing.T) {
	child := s.fork(t, 1)[0]
	defer child.kill(t)
	require.Equal(t, []any{s.Secrets, s.refresh(t).Network}, []any{child.Secrets, child.Network})
	s.requireUses(t, child, s.value)
	_, err := s.daemon.Fork(within(t), s.ID, api.ChildOptions{Env: map[string]string{"API_KEY": "plain"}})
	require.ErrorContains(t, err, "API_KEY is both in env and a secret")

	stranger := s.daemon.childOf(t, s.branch(t))
	defer stranger.kill(t)
	child.setSecrets(t, map[string]api.Secret{})
	for _, b := range []box{stranger, child} {
		require.Empty(t, b.refresh(t).Secrets)
		require.Equal(t, "(None, None)", b.eval(t, `import os; os.getenv("API_KEY"), os.getenv("SSL_CERT_FILE")`))
		b.sh(t, "API_KEY="+placeholder+"; "+curlWithKey+"--cacert /tmp/roots.pem https://api.example.com/")
		require.Equal(t, "api "+placeholder, s.hosts.take())
	}
}

func (s secretScene) life(t *testing.T) {
	d, b := s.daemon, s.daemon.one(t)
	defer b.kill(t)
	require.Equal(t, "False", b.eval(t, `import os; os.path.exists("/usr/local/share/ca-certificates/forkd-secrets.crt")`))
	b.setSecrets(t, apiKey(s.value))
	b.eval(t, `import http.client; conn = http.client.HTTPSConnection("api.example.com")
conn.request("GET", "/", headers={"Authorization": os.environ["API_KEY"]}); conn.getresponse()`)
	require.Equal(t, "api "+s.value, s.hosts.take())

	_, err := d.Rollback(within(t), b.ID, "python")
	require.NoError(t, err)
	helper := d.networkHelper(t)
	d.crash(t)
	killAndWait(t, helper)
	s.world.onHost(t, d.serve)
	s.requireUses(t, b, s.value)

	if !testenv.All() {
		return
	}
	killAndWait(t, d.networkHelper(t))
	eventually(t, "the backend has the secret again", func() bool { return b.try(t, curlWithKey+"-m 60 https://api.example.com/").ExitCode == 0 })
	require.Equal(t, "api "+s.value, s.hosts.take())
	// Without the usual roots, whose hashing takes minutes under emulation.
	b.sh(t, "rm /etc/ssl/certs/*; : >/etc/ca-certificates.conf; update-ca-certificates")
	s.requireUses(t, b, s.value)

	asleep := d.one(t)
	defer asleep.kill(t)
	asleep.do(t, d.Pause)
	asleep.setSecrets(t, apiKey(s.value))
	s.requireUses(t, asleep, s.value)
	// As on an image without certificates.
	asleep.sh(t, "rm -r /etc/ssl/certs /usr/local/share/ca-certificates")
	cold, err := d.Fork(within(t), asleep.ID, api.ChildOptions{Cold: true})
	s.requireUses(t, d.own(t, cold, err)[0], s.value)
	asleep.do(t, d.Restart)
	s.requireUses(t, asleep, s.value)
}

// nowhere comes last, when the guest has used the value in every way.
func (s secretScene) nowhere(t *testing.T) {
	testenv.NotInLab(t)
	testenv.Slow(t)
	d := s.daemon
	s.sh(t, "env >/root/env; sync")
	// With its parent's, a branch's layers are all of the guest's memory and disk.
	pack, err := d.Pack(within(t), s.branch(t))
	require.NoError(t, err)
	defer pack.Close()
	elsewhere := newDaemon(t, "FORKD_NETWORK=none")
	_, err = elsewhere.Unpack(within(t), pack, client.UnpackOptions{})
	require.NoError(t, err)

	for dir, files := range map[string][]string{d.dir: {"/memory", "/disk", "manifest.json", "store.db"}, elsewhere.dir: {"/memory", "/disk", "manifest.json"}} {
		found := search(t, dir, s.value, s.planted)
		require.Empty(t, found[s.value])
		for _, file := range files {
			require.Contains(t, strings.Join(found[s.planted], " "), file)
		}
		require.NotContains(t, strings.Join(search(t, dir+"/snapshots", "API_KEY")["API_KEY"], " "), "manifest.json")
	}
	said := d.log()
	for _, path := range []string{"/v1/sandboxes", "/v1/snapshots", "/metrics", "/v1/sandboxes/" + s.ID + "/network/denials"} {
		_, reply := d.request(t, d.token(), "GET "+path, nil)
		said += reply
	}
	require.True(t, holds([]byte(said), s.planted))
	require.False(t, holds([]byte(said), s.value))
}
