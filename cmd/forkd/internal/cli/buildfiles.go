package cli

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/build/compose"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/config/document"
)

type fileKind int

const (
	templateFile fileKind = iota
	dockerFile
	composeFile
)

// source is what to build: the file if there is one, and the directory that its paths start from.
type source struct {
	// Template is empty for the other kinds, which have their text.
	template.Template
	kind      fileKind
	text      []byte
	file, dir string
}

// servicesKey tells a Compose file from a template, since both may be YAML or JSON under any name.
var servicesKey = regexp.MustCompile(`(?m)^["']?(services|include)["']?\s*:|"services"\s*:\s*\{`)

// findSource takes the flag --file and the argument, each of which may be empty.
func findSource(file, place string) (from source, err error) {
	if from.file, err = findBuildFile(cmp.Or(file, place, ".")); err != nil {
		return from, err
	}
	if from.text, err = document.ReadText(from.file); err != nil {
		return from, document.Locate(from.file, err)
	}
	from.dir = filepath.Dir(from.file)
	name := strings.ToLower(filepath.Base(from.file))
	switch extension := filepath.Ext(name); {
	case !slices.Contains([]string{".yaml", ".yml", ".toml", ".json"}, extension) && !strings.HasPrefix(name, "forkd."):
		from.kind = dockerFile
	case extension != ".toml" && (servicesKey.Match(from.text) || slices.Contains(compose.FileNames, name)):
		from.kind = composeFile
	case file != "" && place != "":
		return from, usageError("give either --file or an argument: the files to copy are those beside the template")
	default:
		from.Template, err = template.Load(from.file)
	}
	if file != "" && place != "" {
		from.dir = place
	}
	return from, err
}

func findBuildFile(path string) (string, error) {
	if info, err := os.Stat(path); err != nil || !info.IsDir() {
		return path, nil //nolint:nilerr // reading it names the cause
	}
	names := slices.Concat(template.FileNames, []string{"Dockerfile", "dockerfile"}, compose.FileNames)
	for _, name := range names {
		if _, err := os.Stat(filepath.Join(path, name)); err == nil {
			return filepath.Join(path, name), nil
		}
	}
	return "", fmt.Errorf("the directory %s has no template (%s), Dockerfile or compose.yaml: write one, or name it with --file", path, strings.Join(template.FileNames, ", "))
}
