// Package template reads the files that describe a build, and packs the files
// that they copy. Clients use it, so it runs on every system.
package template

import (
	"io/fs"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/configs/templates"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
)

// Template is what a file says. What it leaves out is zero.
type Template struct {
	Tag string
	// From is a snapshot's tag. Image is a registry's reference, or the path of a layout or an archive.
	From, Image string
	// ImageName picks one of several images in a layout or an archive.
	ImageName string
	// Debian is the code name of the default image's release, or empty for the usual one.
	Debian             string
	Packages           []string
	Env, Labels        map[string]string
	Workdir, User      string
	Steps              []Step
	Warm, Start, Ready string
	ReadyTimeout       time.Duration
	VCPUs              int
	MemoryMiB, DiskMiB int64
	// Ignore holds patterns of files that are not copied.
	Ignore []string
}

// Step is a shell command or a copy.
type Step struct {
	Run  string
	Copy *Copy
}

// Copy puts a file, or a directory's contents, in the guest.
type Copy struct {
	// From has slashes, and is inside the template's directory.
	From, To, Owner string
	// Line is where the template says so.
	Line int
}

// FileNames are the names under which a template is looked for.
var FileNames = []string{"forkd.yaml", "forkd.yml", "forkd.toml", "forkd.json"}

// Load reads a template. Every mistake is an errdefs.Invalid that says where it is.
func Load(path string) (Template, error) {
	root, err := document.Read(path)
	return decode(path, root, err)
}

func decode(path string, root document.Node, err error) (t Template, _ error) {
	if err == nil {
		err = t.fill(root)
	}
	if err != nil {
		return Template{}, errdefs.Invalid.Errorf("%w", document.Locate(path, err))
	}
	return t, nil
}

const shippedSuffix = ".yaml"

// ShippedNames lists the templates that come with forkd.
func ShippedNames() (names []string) {
	files, _ := fs.ReadDir(templates.Files, ".")
	for _, file := range files {
		names = append(names, strings.TrimSuffix(file.Name(), shippedSuffix))
	}
	return names
}

// IsShipped reports whether a tag is that of one of them.
func IsShipped(tag string) bool { return slices.Contains(ShippedNames(), tag) }

// Shipped returns one of them.
func Shipped(name string) (Template, error) {
	text, err := templates.Files.ReadFile(name + shippedSuffix)
	if err != nil {
		return Template{}, errdefs.NotFound.Errorf("there is no template %.80q: forkd has %s", name, strings.Join(ShippedNames(), ", "))
	}
	root, err := document.Parse(shippedSuffix, text)
	return decode(filepath.Join("templates", name+shippedSuffix), root, err)
}
