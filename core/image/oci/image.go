// Package oci reads container images from registries and archives. It hands out
// each layer as a checked stream, and never unpacks one on the host.
package oci

import (
	"archive/tar"
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/forkd/forkd/core/base/tarutil"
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
	// Config has each name once in its Env, and a clean WorkingDir.
	Config dockerspec.DockerOCIImageConfig
	Layers []Layer
	// RawConfig is the document that ID is the digest of.
	RawConfig []byte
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
	var whole struct {
		Config dockerspec.DockerOCIImageConfig
	}
	if err := json.Unmarshal(rawConfig, &whole); err != nil {
		return nil, errdefs.Invalid.Errorf("its configuration is malformed: %.200s", err.Error())
	}
	image := &Image{ID: digestOf(rawConfig), Config: whole.Config, Layers: layers, RawConfig: rawConfig}
	if image.Config.Env = lastOfEachName(image.Config.Env); image.Config.WorkingDir != "" {
		image.Config.WorkingDir = path.Clean("/" + image.Config.WorkingDir)
	}
	return image, nil
}

// FromRoot returns the image whose only layer is a tar of a root file system, which has the digest diffID.
func FromRoot(root *io.SectionReader, diffID string, config dockerspec.DockerOCIImageConfig) (*Image, error) {
	only := layerIn(root)
	only.DiffID = diffID
	return (&Image{Layers: []Layer{only}}).WithConfig(config)
}

// WithConfig returns an image of the same layers.
func (i *Image) WithConfig(config dockerspec.DockerOCIImageConfig) (*Image, error) {
	diffIDs := []string{}
	for _, layer := range i.Layers {
		diffIDs = append(diffIDs, layer.DiffID)
	}
	raw, err := json.Marshal(map[string]any{
		"os": platform.OS, "architecture": platform.Architecture, "config": config, "rootfs": map[string]any{"type": "layers", "diff_ids": diffIDs},
	})
	if err != nil {
		return nil, err
	}
	return newImage(raw, slices.Clone(i.Layers))
}

func layerIn(file *io.SectionReader) Layer {
	return Layer{Size: file.Size(), open: func() (io.ReadCloser, error) { return io.NopCloser(io.NewSectionReader(file, 0, file.Size())), nil }}
}

// Save writes the image under a name, as `docker save` would. Its layers stay as they are stored, and whoever loads it checks them.
func (i *Image) Save(w io.Writer, name string) error {
	archive, listed := tar.NewWriter(w), tarball.Descriptor{Config: "config.json", RepoTags: []string{withTag(name)}}
	add := func(name string, size int64, content io.Reader) error {
		return tarutil.Write(archive, &tar.Header{Name: name, Size: size, Mode: 0o644}, content)
	}
	for number, layer := range i.Layers {
		stored, err := layer.open()
		if err != nil {
			return err
		}
		listed.Layers = append(listed.Layers, fmt.Sprint("layer-", number))
		if err := errors.Join(add(listed.Layers[number], layer.Size, stored), stored.Close()); err != nil {
			return damaged(err)
		}
	}
	manifest, _ := json.Marshal(tarball.Manifest{listed}) // plain data
	return cmp.Or(add(listed.Config, int64(len(i.RawConfig)), bytes.NewReader(i.RawConfig)), add("manifest.json", int64(len(manifest)), bytes.NewReader(manifest)), archive.Close())
}

func withTag(name string) string {
	if strings.Contains(path.Base(name), ":") {
		return name
	}
	return name + ":latest"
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
