package config

import (
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
	"pgregory.net/rapid"

	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

var sameSettings = map[string]string{
	"a.yaml": "listen: 9000\ndata_dir: /données\nrequire_kvm: yes\nplugin_settings: [memory.m.k=v]\nlimits:\n  children: '5'\n",
	"a.YML":  "---\nListen: &p 9000\ndata_dir: \"/données\"\nrequire_kvm: 'true'\nplugin_settings: memory.m.k=v\nlimits.children: 5\nlimits:\n---\n",
	"a.toml": "listen = 9000\ndata_dir = '/données'\nrequire_kvm = true\nplugin_settings = ['memory.m.k=v']\n[limits]\nchildren = 5\n",
	"b.toml": "listen = '9000'\ndata_dir = \"/données\"\nrequire_kvm = 1\nplugin_settings = 'memory.m.k=v'\nlimits = { children = 5 }",
	"a.json": "{\n  \"listen\": 9000, \"data_dir\": \"/données\", \"require_kvm\": \"on\", \"qemu\": null,\n" +
		"  \"plugin_settings\": [\"memory.m.k=v\"], \"limits\": {\"children\": 5.0}\n}\n",
}

func TestFilesAsPeopleSaveThem(t *testing.T) {
	isolate(t)
	want := mustLoad(t, "", nil)
	want.Listen, want.DataDir, want.PluginDir = "127.0.0.1:9000", "/données", "/données/plugins"
	want.RequireKVM, want.PluginSettings, want.Limits.Children = new(true), []string{"memory.m.k=v"}, 5

	for name, text := range sameSettings {
		forms := map[string]string{
			"plain": text,
			"BOM":   "\ufeff" + text,
			"CRLF":  strings.ReplaceAll(text, "\n", "\r\n"),
			"CR":    strings.ReplaceAll(text, "\n", "\r"),
		}
		for _, order := range []unicode.Endianness{unicode.LittleEndian, unicode.BigEndian} {
			encoded, err := unicode.UTF16(order, unicode.UseBOM).NewEncoder().String(text)
			require.NoError(t, err)
			forms[fmt.Sprint("UTF-16 ", order)] = encoded
		}
		for form, content := range forms {
			t.Run(name+"/"+form, func(t *testing.T) {
				assert.Equal(t, want, mustLoad(t, save(t, name, content), nil))
			})
		}
	}
}

func TestFilesThatSetNothing(t *testing.T) {
	isolate(t)
	for name, text := range map[string]string{
		"a.yaml": "", "b.yaml": "# caf\xe9\n", "c.yaml": "limits: {}\nqemu: ''\nplugin_settings: []", "a.toml": "[limits]", "a.json": "\ufeff\n",
	} {
		assert.Equal(t, mustLoad(t, "", nil), mustLoad(t, save(t, name, text), nil), name)
	}
}

func TestMistakesAreNamed(t *testing.T) {
	isolate(t)
	bomb := "a0: &a0 [x, x]\n"
	for i := 1; i < 30; i++ {
		bomb += fmt.Sprintf("a%d: &a%[1]d [*a%d, *a%[2]d]\n", i, i-1)
	}
	nested := func(depth int) string { return strings.Repeat("[", depth) + strings.Repeat("]", depth) }
	for _, c := range []struct{ name, text, want string }{
		{"a.yaml", "\nhypervsor: qemu", `line 2: unknown key "hypervsor": did you mean "hypervisor"?`},
		{"a.yaml", "limit:\n  children: 1", `line 2: unknown key "limit.children": did you mean "limits.children"?`},
		{"a.yaml", "children:", `did you mean "limits.children"?`},
		{"a.toml", "[limits]\nlisten = 1", `line 2: unknown key "limits.listen": did you mean "listen"?`},
		{"a.json", `{"data-dir": "/a"}`, `did you mean "data_dir"?`},

		{"a.yaml", "qemu: /a\nQEMU: /b", "line 2: qemu is set twice, first on line 1"},
		{"a.toml", "limits.children = 1\n[limits]\nchildren = 2", "line 3: limits.children is set twice"},
		{"a.json", "{\"qemu\": \"/a\",\n\"qemu\": \"/b\"}", "line 2: qemu is set twice"},
		{"a.yaml", "qemu: /a\n---\nqemu: /b", "line 2: a second YAML document"},
		{"a.yaml", "plugin_settings: [memory.m.k=1, memory.m.k=2]", "sets memory.m.k twice"},

		{"a.yaml", "limits:\n  children: many", `line 2: limits.children cannot be "many": want a whole number`},
		{"a.yaml", "limits: 5", "limits is a section"},
		{"a.yaml", "listen: [1, 2]", "listen takes one value"},
		{"a.yaml", "listen: {port: 1}", "listen takes one value"},
		{"a.yaml", "plugin_settings: {a: b}", "takes a list of strings"},
		{"a.yaml", "plugin_settings: [disk.zfs.key=secret]", `cannot hold "disk.zfs.key": want KIND.NAME.key=value`},
		{"a.yaml", "data_dir: /caf\xe9", "line 1: data_dir has characters that are not UTF-8"},
		{"a.yaml", "listen = 9000", "want keys and their values"},
		{"a.toml", "[[limits]]", "limits is a section"},

		{"a.yaml", "qemu: /a\nlimits:\n\tchildren: 1", "yaml: line 3: found character that cannot start any token"},
		{"a.yaml", "qemu: /a\nagent: /b\n- c\nlisten: 1", "yaml: line 2: did not find expected key"},
		{"a.yaml", "qemu: /a\nagent: *nothing\nlisten: 1", "yaml: unknown anchor 'nothing'"},
		{"a.toml", "qemu = '/a'\nagent = b", "line 2: invalid TOML"},
		{"a.toml", "qemu = '/a'\nagent =", "line 2: invalid TOML"},
		{"a.json", "{\n\"qemu\": \"/a\",\n}", "line 3: invalid JSON"},
		{"a.json", "{}\n{}", "line 2: invalid JSON"},
		{"a.json", "// note\n{}", "line 1: invalid JSON: invalid character '/'"},
		{"a.conf", "listen: 1", "must end in .yaml, .yml, .toml or .json"},
		{"a.yaml", "\x7fELF\x02\x00", "neither UTF-8 nor UTF-16 with a byte-order mark"},
		{"a.yaml", "q\x00e\x00m\x00u\x00:\x00", "neither UTF-8 nor UTF-16 with a byte-order mark"},
		{"a.yaml", "data_dir: “/a”", `line 1: data_dir has quotes as part of its value`},
		{"a.yaml", "cluster:\n\u00a0\u00a0listen: 1", `line 2: unknown key "\u00a0\u00a0listen"`},
		{"a.toml", "```toml\nlisten = 1\n```", "line 1: invalid TOML"},

		{"a.yaml", strings.Repeat("#", document.MaxBytes+1), "at most 1 MiB"},
		{"a.yaml", bomb, "aliases expand past the 1 MiB"},
		{"a.yaml", "a: &a [*a]", "at most 32 levels"},
		{"a.yaml", "qemu: " + nested(32), "at most 32 levels"},
		{"a.json", `{"qemu": ` + nested(32) + "}", "at most 32 levels"},
		{"a.toml", "qemu = " + nested(32), "at most 32 levels"},
		{"a.yaml", "qemu: " + nested(500_000), "exceeded max depth"},
		{"a.json", nested(500_000), "exceeded max depth"},
		{"a.toml", "qemu = " + nested(500_000), "nest"},
		{"a.toml", strings.Repeat("a.", 1000) + "a = 1", "at most 32 levels"},
	} {
		file := save(t, c.name, c.text)
		_, err := Load(file, nil)
		assert.ErrorIs(t, err, errdefs.Invalid, c.want)
		assert.ErrorContains(t, err, c.want)
		assert.ErrorContains(t, err, file)
	}
}

func TestUnreadableFileIsNamed(t *testing.T) {
	isolate(t)
	for _, file := range []string{filepath.Join(t.TempDir(), "absent.yaml"), t.TempDir()} {
		_, err := Load(file, nil)
		assert.ErrorIs(t, err, errdefs.Invalid)
		assert.ErrorContains(t, err, file+": cannot read")
	}
}

func TestDamagedFileLoadsOrIsInvalid(t *testing.T) {
	isolate(t)
	for name, text := range sameSettings {
		rapid.Check(t, func(r *rapid.T) {
			from := rapid.IntRange(0, len(text)).Draw(r, "from")
			to := rapid.IntRange(from, len(text)).Draw(r, "to")
			damage := rapid.StringMatching(`[\[\]{}:=,"'#&*!?. \n\t\\a1-]{0,4}`).Draw(r, "damage")
			if _, err := Load(save(t, name, text[:from]+damage+text[to:]), nil); err != nil {
				require.ErrorIs(r, err, errdefs.Invalid)
				require.Regexp(r, name+"(, line |: yaml: )", err.Error())
			}
		})
	}
}
