package template

import (
	"archive/tar"
	"bytes"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/forkd/forkd/core/errdefs"
)

func save(t *testing.T, dir, name, content string) string {
	path := filepath.Join(dir, name)
	require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
	require.NoError(t, os.WriteFile(path, []byte(content), 0o644))
	return path
}

var sameTemplate = map[string]string{
	"a.yaml": "tag: app\nvcpus: 2\nmemory: 512M\ndisk: 2GiB\nready_timeout: 90s\npackages: [jq, g++]\nenv:\n  Word: é\n  N: 010\n" +
		"copy:\n  - {from: src/a, to: /app}\nrun:\n  - |\n    a\n    b\n",
	"b.yaml": "Tag: app\nvcpus: '2'\nmemory_mib: \"512\"\ndisk: 2048 MB\nready-timeout: 90\npackages: jq, g++\nenv: [Word=é, N=010]\n" +
		"steps:\n  - copy: {from: '.\\src\\a', to: /app}\n  - \"a\\nb\\n\"\nwarm:\n",
	"a.toml": "tag = 'app'\nvcpus = 2\nmemory = '0.5G'\ndisk = 2048\nready_timeout = '1m30s'\npackages = ['jq g++']\nenv.Word = 'é'\nenv.N = '010'\n" +
		"[[steps]]\n[steps.copy]\nfrom = 'src/a'\nto = '/app'\n[[steps]]\nrun = '''\na\nb\n'''\n",
	"a.json": `{"tag": "app", "vcpus": "2", "memory": 512, "disk": "2g", "ready_timeout_secs": 90, "packages": ["jq", "g++"],` + "\n" +
		`"env": {"Word": "é", "N": "010"}, "copy": {"from": "src/a/", "to": "/app"}, "run": "a\nb\n"}`,
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	want := Template{
		Tag: "app", VCPUs: 2, MemoryMiB: 512, DiskMiB: 2048, ReadyTimeout: 90 * time.Second, Packages: []string{"jq", "g++"},
		Env: map[string]string{"Word": "é", "N": "010"}, Steps: []Step{{Copy: &Copy{From: "src/a", To: "/app"}}, {Run: "a\nb\n"}},
	}
	for name, text := range sameTemplate {
		windows := strings.ReplaceAll(text, "\n", "\r\n")
		wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
		require.NoError(t, err)
		for _, content := range []string{text, "\ufeff" + text, windows, wide} {
			got, err := Load(save(t, t.TempDir(), name, content))
			require.NoError(t, err)
			got.Steps[0].Copy.Line = 0
			assert.Equal(t, want, got, name)
		}
	}
}

func TestMistakesHaveTheirLineAndCause(t *testing.T) {
	for text, want := range map[string]string{
		"tag: a\npackges: [jq]":            `line 2: unknown key "packges": did you mean "packages"?`,
		"base: python":                     "The keys of a template are copy, debian, disk, env, from, ignore, ",
		"copy:\n  - from: a\n    dest: b":  "The keys of a copy are from, owner, to",
		"memory: 1G\nmemory_mib: 1":        "line 2: memory is set twice, first on line 1",
		"\nmemory: lots":                   `line 2: memory cannot be "lots": want a size`,
		"memory: 1.5":                      "want a size",
		"workdir: “/a”":                    `line 1: workdir has quotes as part of its value`,
		"vcpus: 0":                         "want a whole number",
		"from: a\nimage: b":                "line 2: from and image exclude each other",
		"run: a\nsteps: [b]":               "line 2: steps excludes copy and run",
		"run:\n  - echo note: b":           "line 2: run takes text, not a section",
		"steps:\n  - {run: a, copy: }":     "line 2: a step has either run or copy",
		"packages:\n  - jq\n  - $(reboot)": `line 3: packages: "$(reboot)" is not the name`,
		"packages: [bash-]":                "is not the name",
		"packages: [-oDebug]":              "is not the name",
		"env: [A]":                         "env takes names and their values",
		"env: {A: 1, A: 2}":                `env sets "A" twice`,
		"copy: {from: a}":                  "needs both from and to",
		"copy: {from: a/../../b, to: /}":   "inside the template's directory",
		"copy: {from: 'C:\\b', to: /}":     "inside the template's directory",
		"copy: {from: /etc, to: /}":        "inside the template's directory",
		"run: caf\xe9":                     "line 1: run has characters that are not UTF-8",
		"FROM debian\nRUN true":            "a template has keys and their values",
		"# nothing":                        "the template is empty",
		strings.Repeat("#", 1<<20+1):       "at most 1 MiB",
		"run: " + strings.Repeat("[", 40) + strings.Repeat("]", 40): "at most 32 levels",
	} {
		path := save(t, t.TempDir(), "forkd.yaml", text)
		_, err := Load(path)
		assert.ErrorIs(t, err, errdefs.Invalid, want)
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, path)
	}
}

func TestShippedTemplatesLoad(t *testing.T) {
	require.Equal(t, []string{"base", "code-interpreter-v1", "coding-agent", "docker", "node", "python-data"}, ShippedNames())
	for _, name := range ShippedNames() {
		shipped, err := Shipped(name)
		require.NoError(t, err)
		assert.Equal(t, name, shipped.Tag)
		assert.NotEmpty(t, shipped.Packages)
		// The daemon builds them alone, on the default image.
		assert.Empty(t, shipped.From+shipped.Image)
		for _, step := range shipped.Steps {
			assert.Nil(t, step.Copy)
		}
	}
	_, err := Shipped("../node")
	assert.ErrorContains(t, err, "forkd has base, code-interpreter-v1, coding-agent, docker, node, python-data")
}

func pack(t *testing.T, dir string, c Copy, ignore ...string) (to string, archive []byte, err error) {
	directory, err := OpenDir(dir, ignore)
	require.NoError(t, err)
	defer directory.Close()
	found, err := directory.Find(c)
	if err != nil {
		return "", nil, err
	}
	var out bytes.Buffer
	err = found.Write(&out)
	return found.To, out.Bytes(), err
}

func namesIn(t *testing.T, archive []byte) (names []string) {
	for reader := tar.NewReader(bytes.NewReader(archive)); ; {
		header, err := reader.Next()
		if err == io.EOF {
			return names
		}
		require.NoError(t, err)
		names = append(names, strings.TrimSuffix(header.Name+">"+header.Linkname, ">"))
	}
}

func TestCopies(t *testing.T) {
	dir, outside := t.TempDir(), t.TempDir()
	for _, name := range []string{"src/a.py", "src/a.pyc", "src/cache/x", "src/cache/kept", "src/.env", "top"} {
		save(t, dir, name, name)
	}
	save(t, dir, ".dockerignore", "\ufeff# junk\r\n**/*.pyc\r\nsrc/cache\r\n!src/cache/kept\r\n")
	require.NoError(t, os.Symlink(save(t, outside, "secret", "secret"), dir+"/src/link"))

	_, whole, err := pack(t, dir, Copy{From: "src", To: "/app"}, "**/.env")
	require.NoError(t, err)
	assert.Equal(t, []string{"a.py", "cache/kept", "link>" + outside + "/secret"}, namesIn(t, whole))

	t.Run("times and the umask change nothing, and content does", func(t *testing.T) {
		require.NoError(t, os.Chtimes(dir+"/src/a.py", time.Now(), time.Unix(5, 0)))
		require.NoError(t, os.Chmod(dir+"/src/a.py", 0o664))
		_, again, _ := pack(t, dir, Copy{From: "src", To: "/app"}, "**/.env")
		assert.Equal(t, whole, again)
		save(t, dir, "src/a.py", "src/A.py")
		_, again, _ = pack(t, dir, Copy{From: "src", To: "/app"}, "**/.env")
		assert.NotEqual(t, whole, again)
	})
	t.Run("a file takes the name, or goes in the directory", func(t *testing.T) {
		for to, want := range map[string][]string{"/etc/app.conf": {"/etc", "app.conf"}, "/etc/": {"/etc/", "top"}, ".": {".", "top"}} {
			directory, archive, err := pack(t, dir, Copy{From: "top", To: to})
			require.NoError(t, err)
			assert.Equal(t, want, append([]string{directory}, namesIn(t, archive)...))
		}
	})
	t.Run("what cannot be copied is named", func(t *testing.T) {
		for from, want := range map[string]string{"absent": "no such file", "src/a.pyc": "among the files to ignore", "src/link": "escapes"} {
			_, _, err := pack(t, dir, Copy{From: from, To: "/", Line: 7})
			assert.ErrorContains(t, err, "line 7: cannot copy")
			assert.ErrorContains(t, err, want)
		}
	})
}
