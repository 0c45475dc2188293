package compose

import (
	"io"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
)

var shop = map[string]string{
	"compose.yaml": `version: "3.9"
services:
  web:
    extends: {file: common.yaml, service: logged}
    build: {context: web, args: {WORD: built}}
    env_file: web.env
    environment: [FROM_CLIENT]
    command: echo $$HOME ${GREETING}
    volumes: ["./data:/data", "./made-later:/later", "/var/run/docker.sock:/docker.sock"]
  db:
    image: postgres:${VERSION:-16}
  debug:
    image: unused
    profiles: [debug]
`,
	"common.yaml": "services:\n  logged:\n    environment: {LOG: debug}\n", ".env": "GREETING=cześć\nVERSION=17\n", "web.env": "PRICE='$5'\n", "data/seed": "seed\n",
	"web/Dockerfile": "FROM python\nARG WORD\nRUN echo $WORD\nCOPY . /app\n", "web/.dockerignore": "secret\n", "web/secret": "", "web/app.py": "",
}

func planOf(t *testing.T, files map[string]string) (*plan.Plan, error) {
	tree := filetree.New()
	for name, text := range files {
		require.NoError(t, tree.Add(name, 0o644, text))
	}
	return Build{Path: "compose.yaml", Env: map[string]string{"FROM_CLIENT": "sent"}}.Plan(plan.Inputs{Upload: func(string) (*filetree.Tree, error) { return tree, nil }})
}

// fileForGuest returns the Compose file that a plan writes.
func fileForGuest(t *testing.T, planned *plan.Plan) string {
	steps := planned.Target.Steps
	file, err := steps[len(steps)-1].Copy.Sources[0].Files[0].Open()
	require.NoError(t, err)
	text, err := io.ReadAll(file)
	require.NoError(t, err)
	return string(text)
}

func TestAProjectIsPlannedFromItsOwnFiles(t *testing.T) {
	planned, err := planOf(t, shop)
	require.NoError(t, err)
	var titles []string
	for _, step := range planned.Target.Steps {
		titles = append(titles, step.Title)
	}
	assert.Equal(t, []string{"load postgres:17", "load compose-web", "copy data", "copy compose.yaml"}, titles)
	assert.Equal(t, [][]string{{"db", "web"}, {"postgres:17", "python"}}, [][]string{planned.Services, planned.Images()})
	web := planned.Target.Steps[1].Load.Stage.Steps
	assert.Contains(t, web[0].Run.Env, "WORD=built")
	copied, err := web[1].Copy.Sources[0].Files[0].Digest()
	require.NoError(t, err)

	written := fileForGuest(t, planned)
	for _, line := range []string{"LOG: debug", "PRICE: $$5", "FROM_CLIENT: sent", "- $$HOME", "- cześć", "source: /srv/compose/data", "source: /var/run/docker.sock"} {
		assert.Contains(t, written, line)
	}
	assert.NotRegexp(t, "build:|unused|env_file", written)

	t.Run("also when they were saved on Windows", func(t *testing.T) {
		for _, encoding := range []func(string) (string, error){
			unicode.UTF8.NewEncoder().String, unicode.UTF8BOM.NewEncoder().String, unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String,
		} {
			files := map[string]string{}
			for name, text := range shop {
				files[name], err = encoding(strings.NewReplacer("\n", "\r\n", "./data", `.\\data`).Replace(text))
				require.NoError(t, err)
			}
			planned, err := planOf(t, files)
			require.NoError(t, err)
			assert.Equal(t, written, fileForGuest(t, planned))
			assert.Equal(t, web[0].Run, planned.Target.Steps[1].Load.Stage.Steps[0].Run)
		}
	})
	t.Run("a build leaves out what its .dockerignore names", func(t *testing.T) {
		files := maps.Clone(shop)
		files["web/secret"] = "changed"
		planned, err := planOf(t, files)
		require.NoError(t, err)
		again, err := planned.Target.Steps[1].Load.Stage.Steps[1].Copy.Sources[0].Files[0].Digest()
		require.NoError(t, err)
		assert.Equal(t, copied, again)
	})
}

func TestNoFileOrVariableOfTheDaemonsHostIsRead(t *testing.T) {
	const word = "of-the-host"
	dir := t.TempDir()
	t.Chdir(dir)
	t.Setenv("PRIVATE", word)
	for name, text := range map[string]string{"private.env": "A=" + word, "private.yaml": "services: {a: {image: " + word + "}}", ".env": "PRIVATE=" + word} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600))
	}
	for _, prefix := range []string{"", dir + "/", "../../.." + dir + "/"} {
		for _, text := range []string{
			"services: {a: {image: a, env_file: @private.env}}", "services: {a: {image: a, label_file: @private.env}}",
			"services: {a: {extends: {file: @private.yaml, service: a}}}", "include: [@private.yaml]", "services: {a: {build: {dockerfile: @private.env}}}",
		} {
			_, err := planOf(t, map[string]string{"compose.yaml": strings.ReplaceAll(text, "@", prefix)})
			require.ErrorIs(t, err, errdefs.Invalid, text)
			assert.NotContains(t, err.Error(), word)
		}
	}
	planned, err := planOf(t, map[string]string{"compose.yaml": `services: {a: {image: a, environment: [PRIVATE, "B=${PRIVATE}"]}}`})
	require.NoError(t, err)
	assert.NotContains(t, fileForGuest(t, planned), word)
}

func TestTextsAreMergedInPlaceOfTheFile(t *testing.T) {
	b := Build{Path: "absent.yaml", Texts: []string{`{"services": {"main": {"image": "a", "user": "first"}}}`, "services: {main: {user: second}}"}}
	inputs := plan.Inputs{Upload: func(string) (*filetree.Tree, error) { return filetree.New(), nil }}
	planned, err := b.Plan(inputs)
	require.NoError(t, err)
	assert.Regexp(t, "(?s)image: a.*user: second", fileForGuest(t, planned))
	b.Texts = append(b.Texts, strings.Repeat("#", 1<<20))
	_, err = b.Plan(inputs)
	assert.ErrorContains(t, err, "over the limit of 1 MiB")
}

func TestMistakesAreNamed(t *testing.T) {
	for text, cause := range map[string]string{
		"services:\n\ta: {}":                                                   "line 2",
		"services: {}":                                                         "0 services",
		"services: {a: {imag: a}}":                                             "imag",
		"services: {a: {image: '${TAG:?set TAG}'}}":                            "set TAG",
		"services: {a: {image: a, depends_on: [b]}}":                           `undefined service "b"`,
		"services: {a: {image: a, gpus: all}}":                                 "the service a: it asks for a GPU",
		"services: {a: {image: a, platform: linux/arm64}}":                     "guests are linux/amd64",
		"services: {a: {build: ..}}":                                           "outside the build's context",
		"services: {a: {build: .}}":                                            "Dockerfile: file does not exist",
		`services: {a: {build: {dockerfile_inline: "FROM a\nONBUILD RUN :"}}}`: "dockerfile_inline, line 2",
		"services: {a: {image: a}}\nsecrets: {key: {file: absent}}":            "absent: file does not exist",
	} {
		_, err := planOf(t, map[string]string{"compose.yaml": text})
		assert.ErrorIs(t, err, errdefs.Invalid, text)
		assert.ErrorContains(t, err, cause, text)
	}
}
