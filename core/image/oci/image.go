// Package oci reads container images from registries and archives. It hands out
// each layer as a checked stream, and never unpacks one on the host.
package oci

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	// MaxLayers is a little over what Docker allows.
	MaxLayers = 128
	// maxDocument bounds a manifest, an index or a configuration.
	maxDocument = 8 << 20
)

var platform = v1.Platform{OS: "linux", Architecture: "amd64"}

// Image is an image whose layers have not been read yet.
type Image struct {
	// ID is the digest of its configuration, which covers the layers too.
	ID string
	// Env holds NAME=value entries.
	Env           []string
	Workdir, User string
	Layers        []Layer
}

// Layer is one of an image's tar archives.
type Layer struct {
	// DiffID is the digest of the archive without its compression.
	DiffID string
	// Size is that of the archive as it is stored.
	Size int64
	open func() (io.ReadCloser, error)
}

// newImage pairs a configuration with the layers that its manifest lists.
func newImage(rawConfig []byte, layers []Layer) (*Image, error) {
	config, err := v1.ParseConfigFile(bytes.NewReader(rawConfig))
	if err != nil {
		return nil, errdefs.Invalid.Errorf("its configuration is malformed: %.200s", err.Error())
	}
	switch made := (v1.Platform{OS: config.OS, Architecture: config.Architecture}); {
	case made.OS != "" && made.OS != platform.OS, made.Architecture != "" && made.Architecture != platform.Architecture:
		return nil, wrongPlatform(made.OS + "/" + made.Architecture)
	case len(layers) > MaxLayers:
		return nil, errdefs.TooLarge.Errorf("it has %d layers, and the limit is %d", len(layers), MaxLayers)
	case len(layers) != len(config.RootFS.DiffIDs):
		return nil, errdefs.Invalid.Errorf("it is not a container image: it has %d layers, and its configuration names %d", len(layers), len(config.RootFS.DiffIDs))
	}
	for i, diffID := range config.RootFS.DiffIDs {
		if diffID.Algorithm != "sha256" {
			return nil, errdefs.Unsupported.Errorf("its layers are named by %.20q, and forkd reads only sha256", diffID.Algorithm)
		}
		layers[i].DiffID = diffID.String()
	}
	image := &Image{ID: digestOf(rawConfig), Env: lastOfEachName(config.Config.Env), User: config.Config.User, Layers: layers}
	if config.Config.WorkingDir != "" {
		image.Workdir = path.Clean("/" + config.Config.WorkingDir)
	}
	return image, nil
}

func wrongPlatform(found ...string) error {
	return errdefs.Invalid.Errorf("it is for %.200q, and guests are %s: build or save it with --platform %[2]s", strings.Join(found, ", "), platform.String())
}

func digestOf(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// lastOfEachName also drops the entries that set nothing.
func lastOfEachName(env []string) (kept []string) {
	seen := map[string]bool{"": true}
	for _, entry := range slices.Backward(env) {
		if name, _, sets := strings.Cut(entry, "="); sets && !seen[name] {
			seen[name], kept = true, append(kept, entry)
		}
	}
	slices.Reverse(kept)
	return kept
}

// forGuests returns the entries of an index that can run here. One that names no platform may.
// Errors refer to the index by label.
func forGuests(label string, document []byte) (fitting []v1.Descriptor, err error) {
	var index v1.IndexManifest
	if err := json.Unmarshal(document, &index); err != nil {
		return nil, errdefs.Invalid.Errorf("its %s is malformed: %.200s", label, err.Error())
	}
	var others []string
	for _, entry := range index.Manifests {
		switch made := entry.Platform; {
		case made == nil, made.OS == platform.OS && made.Architecture == platform.Architecture:
			fitting = append(fitting, entry)
		case made.OS != "unknown": // which marks an attestation
			others = append(others, made.String())
		}
	}
	if len(fitting) > 0 {
		return fitting, nil
	}
	if len(others) > 0 {
		return nil, wrongPlatform(others...)
	}
	return nil, errdefs.Invalid.Errorf("its index lists no image")
}
