package oci

import (
	"archive/tar"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	dockerspec "github.com/moby/docker-image-spec/specs-go/v1"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

const (
	maxMembers = 100_000
	// maxNesting bounds a run of links, and of indexes that name indexes.
	maxNesting = 8
)

// archive is a tar file whose members are read in place. The library's readers want a layout unpacked, and bound nothing.
type archive struct {
	files map[string]*io.SectionReader
	links map[string]string
}

// OpenArchive reads a file of `docker save`, a tar of an OCI layout, or a tar of a root file system. id is the file's digest.
// If it has several images, imageName picks one.
func OpenArchive(file *io.SectionReader, id, imageName string) (*Image, error) {
	a := archive{files: map[string]*io.SectionReader{}, links: map[string]string{}}
	switch err := a.scan(file); {
	case errors.Is(err, errIsRoot):
		return FromRoot(file, id, dockerspec.DockerOCIImageConfig{})
	case err != nil:
		return nil, errdefs.Invalid.Errorf("it is not a whole tar file: %w", err)
	case a.files["manifest.json"] != nil:
		return a.savedImage(imageName)
	case a.files["index.json"] != nil:
		return a.layoutImage(imageName)
	}
	return nil, errNoImage
}

var (
	errNoImage = errdefs.Invalid.Errorf("it has neither the manifest.json of `docker save`, nor the index.json of an OCI layout, nor the /bin, /etc or /usr of a root file system")
	errIsRoot  = errors.New("it is a root file system")
	// rootMember and imageMember match what tells the two kinds of archive.
	rootMember  = regexp.MustCompile(`^/?(bin|etc|lib|sbin|usr)(/|$)`)
	imageMember = regexp.MustCompile(`^(manifest\.json|index\.json|oci-layout|blobs/sha256/.*|[0-9a-f]{64}/layer\.tar|(sha256:)?[0-9a-f]{64}(\.json|\.tar|\.tar\.gz)?)$`)
)

// CheckArchive reads only as much of a file as shows that OpenArchive could take it, once it is decompressed.
func CheckArchive(stream io.Reader) error {
	errFound := errors.New("found")
	plain, err := Decompress(stream)
	if err == nil {
		err = tarutil.Each(plain, func(header *tar.Header, _ io.Reader) error {
			if member := path.Clean(header.Name); rootMember.MatchString(member) || imageMember.MatchString(member) {
				return errFound
			}
			return nil
		})
	}
	if errors.Is(err, errFound) {
		return nil
	} else if err != nil {
		return errdefs.Invalid.Errorf("it is not a tar file, plain or compressed with gzip or zstd: %w", err)
	}
	return errNoImage
}

func (a archive) scan(file *io.SectionReader) error {
	members := 0
	return tarutil.Each(file, func(header *tar.Header, _ io.Reader) error {
		if members++; members >= maxMembers {
			return errors.New("it has too many members")
		}
		member := path.Clean(header.Name)
		if rootMember.MatchString(member) {
			return errIsRoot
		} else if len(member)+len(header.Linkname) > 1024 { // no image has such a name
			return nil
		}
		switch offset, _ := file.Seek(0, io.SeekCurrent); header.Typeflag {
		case tar.TypeReg:
			a.files[member] = io.NewSectionReader(file, offset, header.Size)
		case tar.TypeSymlink:
			a.links[member] = path.Join(path.Dir(member), header.Linkname)
		case tar.TypeLink:
			a.links[member] = path.Clean(header.Linkname)
		}
		return nil
	})
}

func (a archive) open(member string) (*io.SectionReader, error) {
	target := path.Clean(member)
	for range maxNesting {
		if file := a.files[target]; file != nil {
			return io.NewSectionReader(file, 0, file.Size()), nil
		}
		target = a.links[target]
	}
	return nil, errdefs.Invalid.Errorf("it lacks %.200q", member)
}

func (a archive) read(member string) ([]byte, error) {
	file, err := a.open(member)
	if err != nil {
		return nil, err
	}
	if file.Size() > maxDocument {
		return nil, errdefs.TooLarge.Errorf("its %.200q has %d bytes, and the limit is %d", member, file.Size(), maxDocument)
	}
	data, err := io.ReadAll(file)
	if hash, named := strings.CutPrefix(member, "blobs/sha256/"); err == nil && named && digestOf(data) != "sha256:"+hash {
		return nil, errdefs.Invalid.Errorf("its %.200q is damaged: it has another digest", member)
	}
	return data, err
}

func (a archive) decode(member string, into any) error {
	data, err := a.read(member)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(data, into); err != nil {
		return errdefs.Invalid.Errorf("its %.200q is malformed: %.200s", member, err.Error())
	}
	return nil
}

func (a archive) image(configMember string, layerMembers []string) (*Image, error) {
	config, err := a.read(configMember)
	if err != nil {
		return nil, err
	}
	layers := make([]Layer, len(layerMembers))
	for i, member := range layerMembers {
		file, err := a.open(member)
		if err != nil {
			return nil, err
		}
		layers[i] = layerIn(file)
	}
	return newImage(config, layers)
}

func (a archive) savedImage(imageName string) (*Image, error) {
	var saved tarball.Manifest
	if err := a.decode("manifest.json", &saved); err != nil {
		return nil, err
	}
	chosen, err := choose(saved, imageName, func(image tarball.Descriptor) []string { return image.RepoTags })
	if err != nil {
		return nil, err
	}
	return a.image(chosen.Config, chosen.Layers)
}

func blobPath(blob v1.Descriptor) string {
	return path.Join("blobs", blob.Digest.Algorithm, blob.Digest.Hex)
}

func (a archive) layoutImage(imageName string) (*Image, error) {
	fitting, err := a.index("index.json")
	if err != nil {
		return nil, err
	}
	chosen, err := choose(fitting, imageName, func(entry v1.Descriptor) []string {
		return []string{entry.Annotations["io.containerd.image.name"], entry.Annotations["org.opencontainers.image.ref.name"], entry.Digest.String()}
	})
	for depth := 0; err == nil && chosen.MediaType.IsIndex() && depth < maxNesting; depth++ {
		if fitting, err = a.index(blobPath(chosen)); err == nil {
			chosen = fitting[0]
		}
	}
	if err != nil {
		return nil, err
	}
	var manifest v1.Manifest
	if err := a.decode(blobPath(chosen), &manifest); err != nil {
		return nil, err
	}
	var layers []string
	for _, layer := range manifest.Layers {
		layers = append(layers, blobPath(layer))
	}
	return a.image(blobPath(manifest.Config), layers)
}

func (a archive) index(member string) ([]v1.Descriptor, error) {
	document, err := a.read(member)
	if err != nil {
		return nil, err
	}
	return forGuests(fmt.Sprintf("%.200q", member), document)
}

// choose returns the image that has the name, or with no name the only one.
func choose[T any](images []T, wanted string, namesOf func(T) []string) (chosen T, err error) {
	if len(images) == 0 {
		return chosen, errdefs.Invalid.Errorf("it lists no image")
	}
	if len(images) == 1 && wanted == "" {
		return images[0], nil
	}
	var known []string
	for _, image := range images {
		names := namesOf(image)
		if wanted != "" && slices.ContainsFunc(names, func(given string) bool { return SameName(given, wanted) }) {
			return image, nil
		}
		known = append(known, cmp.Or(cmp.Or(names...), "(unnamed)"))
	}
	return chosen, errdefs.Invalid.Errorf("image_name must pick one of its images: %.1000q", strings.Join(known, ", "))
}

// SameName takes python to be docker.io/library/python:latest.
func SameName(a, b string) bool {
	first, firstErr := name.ParseReference(a)
	second, secondErr := name.ParseReference(b)
	return a == b || (firstErr == nil && secondErr == nil && first.Name() == second.Name())
}
