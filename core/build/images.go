package build

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/tenant"
)

// registryScheme begins a stand-in that is another image in a registry.
const registryScheme = "docker-image://"

// cutUpload reads upload:ID, which may end in #NAME to pick one of the upload's images.
func cutUpload(image string) (id, name string, isUpload bool) {
	rest, isUpload := strings.CutPrefix(image, uploadScheme)
	id, name, _ = strings.Cut(rest, "#")
	return id, name, isUpload
}

func checkStandIn(name, standIn string) error {
	if tag, ok := strings.CutPrefix(standIn, plan.SnapshotScheme); ok {
		return label.CheckTag(tag)
	} else if reference, ok := strings.CutPrefix(standIn, registryScheme); ok {
		return oci.CheckReference(reference)
	} else if !strings.HasPrefix(standIn, uploadScheme) {
		return errdefs.Invalid.Errorf("build_contexts: %.100s stands for %.100q, which begins with none of %s, %s and %s", name, standIn, plan.SnapshotScheme, registryScheme, uploadScheme)
	}
	return nil
}

// standInFor returns the image to use for a reference, which is that itself unless it has a stand-in.
func (r Recipe) standInFor(reference string) string {
	for _, name := range slices.Sorted(maps.Keys(r.StandIns)) {
		if oci.SameName(name, reference) {
			return strings.TrimPrefix(r.StandIns[name], registryScheme)
		}
	}
	return reference
}

// checkCredentials keeps a password from a registry that it was not meant for.
func (r Request) checkCredentials(references []string) error {
	registries := map[string]bool{}
	for _, reference := range references {
		if image := r.standInFor(reference); !strings.HasPrefix(image, uploadScheme) && !strings.HasPrefix(image, plan.SnapshotScheme) {
			registries[oci.RegistryOf(image)] = true
		}
	}
	if len(registries) > 1 && r.Credentials != (oci.Credentials{}) {
		return errdefs.Invalid.Errorf("the build asks the registries %s, so one login cannot serve: use `docker login` for each, or registry_auths", strings.Join(slices.Sorted(maps.Keys(registries)), " and "))
	}
	return nil
}

// credentialsFor falls back, for the administrator, on what `docker login` has saved for the daemon's user.
func (j *job) credentialsFor(reference string) oci.Credentials {
	for registry, login := range j.Logins {
		if oci.SameRegistry(registry, oci.RegistryOf(reference)) {
			return login
		}
	}
	if j.Credentials != (oci.Credentials{}) || j.owner != tenant.Admin {
		return j.Credentials
	}
	saved, err := oci.DockerCredentials(reference)
	if err != nil { // a public image needs none
		j.log.Line("warning: " + err.Error())
	}
	return saved
}

// openImage takes an upload or a registry's reference.
func (j *job) openImage(ctx context.Context, reference string) (image *oci.Image, err error) {
	if id, name, isUpload := cutUpload(reference); isUpload {
		image, err = j.openUploadedImage(id, name)
	} else {
		image, err = j.pull(ctx, reference)
	}
	if err != nil {
		return nil, err
	}
	config := image.Config
	return image, errors.Join(guest.CheckText("the image's ENV", config.Env...), guest.CheckText("the image's WORKDIR or USER", config.WorkingDir, config.User))
}

func (j *job) pull(ctx context.Context, reference string) (*oci.Image, error) {
	j.log.Line("asking the registry about " + reference)
	return oci.Puller{Credentials: j.credentialsFor(reference), PublicOnly: j.owner != tenant.Admin, Mirrors: j.service.options.RegistryMirrors}.Pull(ctx, reference)
}

func (j *job) openUploadedImage(id, name string) (*oci.Image, error) {
	archive, err := j.upload(id)
	if err != nil {
		return nil, err
	}
	opened, err := oci.OpenArchive(archive, id, name)
	if err != nil {
		return nil, fmt.Errorf("the uploaded image: %w", err)
	}
	return opened, nil
}
