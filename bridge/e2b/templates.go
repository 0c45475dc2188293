package e2b

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/forkd/forkd/core/build"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/audit"
)

const (
	// A build is remembered for this long after it was asked for, or has ended.
	buildMemory = time.Hour
	// maxRemembered is for each tenant.
	maxRemembered = 1000
	// maxLogEntries bounds a build's, and logPage those of one reply.
	maxLogEntries, logPage = 10_000, 100
	uploadsPath            = "/templates/uploads/"
)

// requestedBuild is one of a template. E2B's SDKs ask for it, send its files, and then start it.
type requestedBuild struct {
	owner, template string
	tags            []string
	vcpus           int
	memoryMiB       int64

	// The rest is guarded by the mu of its templateBuilds.
	status  string
	entries []logEntry
	reason  *failureReason
	// since is zero while it runs.
	since time.Time
}

type logEntry struct {
	Timestamp time.Time `json:"timestamp"`
	Message   string    `json:"message"`
	Level     string    `json:"level"`
}

type failureReason struct {
	Message string `json:"message"`
	Step    string `json:"step,omitempty"`
}

// templateBuilds has the builds by id. None outlasts the daemon.
type templateBuilds struct {
	mu   sync.Mutex
	byID map[string]*requestedBuild
}

func (t *templateBuilds) add(b *requestedBuild) (string, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	count := 0
	for id, other := range t.byID {
		if !other.since.IsZero() && time.Since(other.since) > buildMemory {
			delete(t.byID, id)
		} else if other.owner == b.owner {
			count++
		}
	}
	if count >= maxRemembered {
		return "", errdefs.OverQuota.Errorf("%d builds were asked for in the last hour, which is the limit", maxRemembered)
	}
	id := uuid.NewString()
	t.byID[id] = b
	return id, nil
}

// with calls use under mu.
func (t *templateBuilds) with(ctx context.Context, id string, use func(*requestedBuild) error) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if b := t.byID[id]; b != nil && b.owner == tenant.Caller(ctx) {
		return use(b)
	}
	return errdefs.NotFound.Errorf("build %.80s not found", id)
}

type buildRequest struct {
	Name      string   `json:"name"`
	Alias     string   `json:"alias"`
	Tags      []string `json:"tags"`
	TeamID    string   `json:"teamID"`
	CPUCount  int      `json:"cpuCount"`
	MemoryMiB int64    `json:"memoryMB"`
}

type buildStart struct {
	FromImage    string            `json:"fromImage"`
	FromTemplate string            `json:"fromTemplate"`
	Registry     map[string]string `json:"fromImageRegistry"`
	Force        bool              `json:"force"`
	Steps        []templateStep    `json:"steps"`
	StartCmd     string            `json:"startCmd"`
	ReadyCmd     string            `json:"readyCmd"`
}

func filesName(hash string) string { return "e2b " + hash }

func (p *controlPlane) templateRoutes() {
	route(p.control, "POST /v3/templates", func(_ http.ResponseWriter, r *http.Request, in buildRequest) (reply, error) {
		template, tags, err := splitName(cmp.Or(in.Name, in.Alias), in.Tags)
		if err != nil {
			return reply{}, err
		}
		id, err := p.builds.add(&requestedBuild{
			owner: tenant.Caller(r.Context()), template: template, tags: tags, vcpus: in.CPUCount, memoryMiB: in.MemoryMiB, status: "waiting", since: time.Now(),
		})
		names := []string{template}
		return reply{http.StatusAccepted, map[string]any{"templateID": template, "buildID": id, "public": false, "names": names, "aliases": names, "tags": tags}}, err
	})
	route(p.control, "GET /templates/{template}/files/{hash}", func(_ http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		hash, scheme := r.PathValue("hash"), "http"
		if !versionTag.MatchString(hash) {
			return reply{}, errdefs.Invalid.Errorf("%.200q is not a hash", hash)
		} else if r.TLS != nil || r.Header.Get("X-Forwarded-Proto") == "https" {
			scheme = "https"
		}
		expiry := strconv.FormatInt(time.Now().Add(buildMemory).Unix(), 10)
		link := fmt.Sprintf("%s://%s%s%s?until=%s&token=%s", scheme, r.Host, uploadsPath, hash, expiry, sign(p.Server, uploadsPath+expiry, hash, audit.Of(r.Context()).TokenID))
		return reply{http.StatusCreated, map[string]any{"present": p.Engine.Builds.Uploads.Named(tenant.Caller(r.Context()), filesName(hash)) != "", "url": link}}, nil
	})
	route(p.control, "POST /v2/templates/{template}/builds/{build}", p.startBuild)
	route(p.control, "GET /templates/{template}/builds/{build}/status", func(_ http.ResponseWriter, r *http.Request, _ none) (answer reply, err error) {
		offset, _ := strconv.Atoi(r.URL.Query().Get("logsOffset"))
		err = p.builds.with(r.Context(), r.PathValue("build"), func(b *requestedBuild) error {
			page := b.entries[min(max(offset, 0), len(b.entries)):]
			status := map[string]any{
				"templateID": b.template, "buildID": r.PathValue("build"), "status": b.status, "logs": []string{}, "logEntries": append([]logEntry{}, page[:min(logPage, len(page))]...),
			}
			if answer = (reply{http.StatusOK, status}); b.reason != nil {
				status["reason"] = b.reason
			}
			return nil
		})
		return answer, err
	})
}

// receiveFiles takes a step's files at a signed URL, since the SDKs send no key with them.
func (b *Bridge) receiveFiles(w http.ResponseWriter, r *http.Request) {
	hash, expiry := strings.TrimPrefix(r.URL.Path, uploadsPath), r.URL.Query().Get("until")
	tokenID, isSigned := b.verify(r.URL.Query().Get("token"), uploadsPath+expiry, hash)
	if !isSigned || checkExpiry(expiry) != nil {
		reject(w, r, errdefs.Unauthorized, "the link for this upload is wrong, or has expired")
		return
	}
	known, leave, err := b.AuthenticateID(w, r, tokenID)
	if err != nil {
		reject(w, r, err, "the API key that this link came from was revoked")
		return
	}
	defer leave()
	owner, uploads := tenant.Caller(known.Context()), b.Engine.Builds.Uploads
	id, err := uploads.Add(owner, known.Body, max(r.ContentLength, 0))
	if err == nil {
		uploads.Name(owner, filesName(hash), id)
	}
	reply{http.StatusOK, none{}}.send(w, known, err)
}

func (p *controlPlane) startBuild(_ http.ResponseWriter, r *http.Request, in buildStart) (reply, error) {
	ctx, id := context.WithoutCancel(r.Context()), r.PathValue("build")
	request, err := p.requestOf(ctx, in)
	if err != nil {
		return reply{}, err
	}
	return reply{http.StatusAccepted, none{}}, p.builds.with(ctx, id, func(b *requestedBuild) error {
		if b.status != "waiting" {
			return errdefs.Conflict.Errorf("build %s has been started before", id)
		}
		request.Tag, request.VCPUs, request.MemoryMiB = tagOf(b.template+":"+b.tags[0]), b.vcpus, b.memoryMiB
		request.Labels = map[string]string{nameLabel: b.template, tagLabel: b.tags[0]}
		started, err := p.Engine.Builds.Start(ctx, request)
		if err == nil {
			b.status, b.since = "building", time.Time{}
			audit.Of(ctx).Object = map[string]string{"tag": request.Tag}
			go p.follow(ctx, b, started)
		}
		return err
	})
}

func (p *controlPlane) requestOf(ctx context.Context, in buildStart) (request build.Request, err error) {
	frontend := templateBuild{Image: in.FromImage, Template: in.FromTemplate, Steps: in.Steps, Files: map[string]string{}, HasStart: in.StartCmd != ""}
	if (in.FromImage == "") == (in.FromTemplate == "") {
		return request, errdefs.Invalid.Errorf("a template has either fromImage or fromTemplate")
	}
	for _, step := range in.Steps {
		if id := p.Engine.Builds.Uploads.Named(tenant.Caller(ctx), filesName(step.FilesHash)); id != "" {
			frontend.Files[step.FilesHash] = id
		}
	}
	switch in.Registry["type"] {
	case "", "registry":
		request.Credentials = oci.Credentials{Username: in.Registry["username"], Password: in.Registry["password"]}
	case "gcp":
		request.Credentials = oci.Credentials{Username: "_json_key", Password: in.Registry["serviceAccountJson"]}
	default:
		return request, unsupported("from_aws_registry: give from_image the user AWS, and the output of `aws ecr get-login-password`")
	}
	request.Frontend, request.Reuse, request.NoCache = frontend, true, in.Force
	request.Start, request.Ready = withProfile(in.StartCmd), withProfile(in.ReadyCmd)
	return request, guest.CheckText("startCmd or readyCmd", in.StartCmd, in.ReadyCmd)
}

// withProfile gives a command what a login shell has, as E2B does.
func withProfile(line string) string {
	if line == "" {
		return ""
	}
	return "[ ! -r /etc/profile ] || . /etc/profile; " + line
}

// follow turns the build's log into entries, and gives the result its other tags.
func (p *controlPlane) follow(ctx context.Context, b *requestedBuild, started *build.Build) {
	for text, offset, _ := started.Log.Read(ctx, 0); text != ""; text, offset, _ = started.Log.Read(ctx, offset) {
		p.builds.mu.Lock()
		for line := range strings.Lines(text) {
			if line = strings.TrimSpace(line); line != "" && len(b.entries) < maxLogEntries {
				b.entries = append(b.entries, logEntry{time.Now().UTC(), fmt.Sprintf("%.500s", line), "info"})
			}
		}
		p.builds.mu.Unlock()
	}
	_, err := started.Wait(ctx)
	if err == nil {
		_, err = p.assignTags(ctx, b.template+":"+b.tags[0], b.tags[1:])
	}
	p.builds.mu.Lock()
	defer p.builds.mu.Unlock()
	if b.status, b.since = "ready", time.Now(); err != nil {
		b.status, b.reason = "error", reasonOf(err)
	}
}

func reasonOf(err error) *failureReason {
	failed, ok := errors.AsType[*plan.StepError](err)
	if !ok {
		return &failureReason{Message: err.Error()}
	}
	reason := &failureReason{failed.Err.Error(), failed.Step.Where}
	if errors.Is(err, plan.ErrNoUser) { // in E2B's words, which programs look for
		reason.Message = fmt.Sprintf("failed to run command '%s': command failed: unauthenticated: invalid username: '%s'", strings.TrimPrefix(failed.Step.Title, "RUN "), failed.Step.Run.User)
	}
	return reason
}
