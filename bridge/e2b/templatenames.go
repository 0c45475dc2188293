package e2b

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/forkd/forkd/core/base/label"
	shipped "github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/snapshot"
)

// E2B names a build NAME:TAG. Each such name is one snapshot here, whose labels say what it stands for.
const (
	nameLabel, tagLabel, buildLabel = "e2b.name", "e2b.tag", "e2b.build"
	defaultTag                      = "default"
)

var (
	templateName = regexp.MustCompile(`^[\w./-]{1,128}$`)
	versionTag   = regexp.MustCompile(`^[\w.-]{1,128}$`)
	notInATag    = regexp.MustCompile(`[^\w-]`)
)

// tagOf returns the snapshot's tag for one of E2B's names. That is the name itself where it can be.
func tagOf(name string) string {
	if name = strings.TrimSuffix(name, ":"+defaultTag); name == "" || label.CheckTag(name) == nil {
		return name
	}
	return fmt.Sprintf("t%.45s-%.8x", notInATag.ReplaceAllString(name, "-"), sha256.Sum256([]byte(name)))
}

// splitName returns a name's template, and its tag before the others. With none, the tag is the default one.
func splitName(name string, more []string) (template string, tags []string, err error) {
	template, own, hasOwn := strings.Cut(name, ":")
	if tags = more; hasOwn {
		tags = append([]string{own}, more...)
	} else if len(tags) == 0 {
		tags = []string{defaultTag}
	}
	if !templateName.MatchString(template) {
		return "", nil, errdefs.Invalid.Errorf("%.200q is not a template's name", template)
	}
	return template, tags, checkTags(tags)
}

func checkTags(tags []string) error {
	const most = 32
	if len(tags) > most {
		return errdefs.Invalid.Errorf("there are %d tags, and the limit is %d", len(tags), most)
	}
	for _, tag := range tags {
		if !versionTag.MatchString(tag) {
			return errdefs.Invalid.Errorf("%.200q is not a tag: it has letters, digits, dots, hyphens and underscores", tag)
		}
	}
	return nil
}

type tagsRequest struct {
	Target string   `json:"target"`
	Name   string   `json:"name"`
	Tags   []string `json:"tags"`
}

type templateTag struct {
	Tag       string    `json:"tag"`
	BuildID   string    `json:"buildID"`
	CreatedAt time.Time `json:"createdAt"`
}

// buildOf makes up the id of a snapshot that no build of E2B's has made.
func buildOf(m *snapshot.Manifest) string {
	return cmp.Or(m.Labels[buildLabel], uuid.NewSHA1(uuid.Nil, []byte(m.ID)).String())
}

// versionsOf returns a template's snapshots by E2B's tag.
func (p *controlPlane) versionsOf(ctx context.Context, template string) map[string]snapshot.Summary {
	versions := map[string]snapshot.Summary{}
	for _, each := range p.Engine.Snapshots.List(ctx, nil) {
		if each.Manifest != nil && each.Tag == tagOf(template) {
			versions[defaultTag] = each
		} else if tag := each.Labels[tagLabel]; each.Manifest != nil && each.Tag == tagOf(template+":"+tag) {
			versions[tag] = each
		}
	}
	return versions
}

// assignTags gives a snapshot more of its template's tags, and returns the id of its build.
func (p *controlPlane) assignTags(ctx context.Context, name string, tags []string) (string, error) {
	template, _, _ := strings.Cut(name, ":")
	source, err := p.Engine.Snapshots.Acquire(ctx, tagOf(name))
	if err != nil {
		return "", err
	}
	defer p.Engine.Snapshots.Release(ctx, source.Ref())
	for _, tag := range tags {
		naming := snapshot.Naming{Tag: tagOf(template + ":" + tag), Labels: map[string]string{nameLabel: template, tagLabel: tag, buildLabel: buildOf(source)}, Replace: true}
		if naming.Tag != source.Tag {
			if err := p.Engine.Snapshots.Alias(ctx, source, naming); err != nil {
				return "", err
			}
		}
	}
	return buildOf(source), nil
}

func (p *controlPlane) nameRoutes() {
	// One route, since the mux cannot tell /templates/aliases/NAME from /templates/NAME/tags.
	route(p.control, "GET /templates/{first}/{second}", func(_ http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		if first, second := r.PathValue("first"), r.PathValue("second"); first == "aliases" {
			return p.findAlias(r.Context(), second)
		} else if second == "tags" {
			return p.listTags(r.Context(), first)
		}
		return reply{}, statusError{http.StatusNotImplemented, unsupported(fmt.Sprintf("GET %.200s of E2B's API", r.URL.Path))}
	})
	route(p.control, "POST /templates/tags", func(_ http.ResponseWriter, r *http.Request, in tagsRequest) (reply, error) {
		if err := checkTags(in.Tags); err != nil {
			return reply{}, err
		}
		build, err := p.assignTags(r.Context(), in.Target, in.Tags)
		return reply{http.StatusCreated, map[string]any{"tags": in.Tags, "buildID": build}}, err
	})
	route(p.control, "DELETE /templates/tags", func(_ http.ResponseWriter, r *http.Request, in tagsRequest) (reply, error) {
		err := checkTags(in.Tags)
		for _, tag := range in.Tags {
			if err == nil {
				err = p.Engine.DeleteSnapshot(r.Context(), tagOf(in.Name+":"+tag), snapshot.Keep)
			}
		}
		return noContent, err
	})
}

func (p *controlPlane) findAlias(ctx context.Context, name string) (reply, error) {
	template, tag, hasTag := strings.Cut(name, ":")
	versions := p.versionsOf(ctx, template)
	if _, found := versions[tag]; !found && (hasTag || len(versions) == 0) && !shipped.IsShipped(tagOf(name)) {
		return reply{}, errdefs.NotFound.Errorf("template %.200s not found", name)
	}
	return reply{http.StatusOK, map[string]any{"templateID": template, "public": false}}, nil
}

func (p *controlPlane) listTags(ctx context.Context, template string) (reply, error) {
	versions, tags := p.versionsOf(ctx, template), []templateTag{}
	if len(versions) == 0 {
		return reply{}, errdefs.NotFound.Errorf("template %.200s not found", template)
	}
	for _, tag := range slices.Sorted(maps.Keys(versions)) {
		tags = append(tags, templateTag{tag, buildOf(versions[tag].Manifest), versions[tag].CreatedAt})
	}
	return reply{http.StatusOK, tags}, nil
}
