package rest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/build"
	"github.com/forkd/forkd/core/build/compose"
	"github.com/forkd/forkd/core/build/dockerfile"
	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
	"github.com/forkd/forkd/core/tenant/audit"
)

const buildPath, buildLogPath, uploadsPath = "/v1/snapshots", snapshotPath + "/log", "/v1/uploads"

type buildHandlers struct{ builds *build.Service }

func (h buildHandlers) addRoutes(m *mux) {
	register(m, route{"create-snapshot", http.MethodPost, buildPath, "Build a snapshot", http.StatusCreated}, h.createSnapshot)
	m.alsoAnswers(buildPath, http.StatusCreated, http.StatusOK)
	m.alsoAnswers(buildPath, http.StatusCreated, http.StatusAccepted)
	register(m, route{"build-log", http.MethodGet, buildLogPath, "Follow a tag's latest build, as JSON lines", 0}, h.buildLog)
	registerJSON(m, route{"upload", http.MethodPost, uploadsPath, "Send a tar for a build", http.StatusCreated}.with(m, streamed),
		func(ctx context.Context, in *rawRequest) (api.Upload, error) {
			id, err := h.builds.Uploads.Add(tenant.Caller(ctx), in.request.Body, max(in.request.ContentLength, 0))
			return api.Upload{Upload: id}, err
		})
	registerJSON(m, route{"match-ignored", http.MethodPost, uploadsPath + "/ignored", "Say which paths an ignore file leaves out of a build", 0}, matchIgnored)
	paths := m.api.OpenAPI().Paths
	paths[buildLogPath].Get.Responses["200"].Content = m.streamOf(linesType, api.BuildEvent{})
	paths[uploadsPath].Post.RequestBody = &huma.RequestBody{Required: true, Content: m.streamOf(archiveType, nil)}
}

// createSnapshot's build carries on if the client goes away.
func (h buildHandlers) createSnapshot(ctx context.Context, in *body[api.SnapshotRequest]) (*withStatus[api.Snapshot], error) {
	request, err := decodeBuild(in.Body)
	if err != nil {
		return nil, err
	}
	started, err := h.builds.Start(ctx, request)
	if errors.Is(err, snapshot.ErrTagTaken) {
		return nil, errdefs.Invalid.Errorf("%w", err) // on this route alone, the Rust forkd answers 400
	} else if err != nil {
		return nil, err
	}
	audit.Of(ctx).Object = map[string]string{"tag": request.Tag}
	if !valueOr(in.Body.Wait, true) {
		pending := snapshot.Summary{Naming: snapshot.Naming{Tag: request.Tag, Labels: request.Labels}, CreatedAt: time.Now()}
		return &withStatus[api.Snapshot]{http.StatusAccepted, encodeSnapshot(pending)}, nil
	}
	result, err := started.Wait(ctx)
	if result.Reused {
		return &withStatus[api.Snapshot]{http.StatusOK, encodeSnapshot(result.Summary)}, err
	}
	return &withStatus[api.Snapshot]{http.StatusCreated, encodeSnapshot(result.Summary)}, err
}

func decodeBuild(given api.SnapshotRequest) (build.Request, error) {
	recipe := build.Recipe{
		Tag: given.Tag, Labels: given.Labels, From: given.From, Image: given.Image, ImageName: given.ImageName, Kernel: given.Kernel, RootFS: given.RootFS,
		VCPUs: valueOr(given.VCPUs, 0), MemoryMiB: valueOr(given.MemoryMiB, 0), DiskMiB: valueOr(given.DiskMiB, 0),
		Env: given.Env, Workdir: given.Workdir, User: given.User, Packages: given.Packages,
		StandIns: given.BuildContexts, Entrypoint: given.Entrypoint,
		Warm: given.Warm, Start: given.Start, Ready: given.Ready, ReadyTimeout: codec.Duration(given.ReadyTimeoutSecs),
	}
	for _, c := range given.Copy {
		recipe.Steps = append(recipe.Steps, build.Step{Copy: (*build.Copy)(&c)})
	}
	for _, line := range given.Run {
		recipe.Steps = append(recipe.Steps, build.Step{Run: line})
	}
	for _, step := range given.Steps {
		recipe.Steps = append(recipe.Steps, build.Step{Run: step.Run, Copy: (*build.Copy)(step.Copy)})
	}
	var debianErr, frontendErr, authErr error
	recipe.Debian, debianErr = template.ParseDebian(given.Debian)
	recipe.Frontend, frontendErr = decodeFrontend(given)
	request := build.Request{Recipe: recipe, Logins: map[string]oci.Credentials{}, Secrets: given.Secrets, Reuse: given.Reuse, NoCache: given.NoCache}
	request.Credentials, authErr = decodeAuth(valueOr(given.RegistryAuth, api.RegistryAuth{}))
	for registry, auth := range given.RegistryAuths {
		if authErr == nil {
			request.Logins[registry], authErr = decodeAuth(auth)
		}
	}
	return request, cmp.Or(debianErr, frontendErr, authErr)
}

func decodeAuth(auth api.RegistryAuth) (oci.Credentials, error) {
	if (auth.Username == "") != (auth.Password == "") || (auth.Token != "" && auth.Username != "") {
		return oci.Credentials{}, errdefs.Invalid.Errorf("registry_auth has either a username and a password, or a token")
	}
	return oci.Credentials(auth), nil
}

func decodeFrontend(given api.SnapshotRequest) (plan.Frontend, error) {
	switch {
	case given.Compose != "" && (given.Dockerfile+given.Target != "" || given.Context == ""):
		return nil, errdefs.Invalid.Errorf("compose needs a context, and excludes dockerfile and target")
	case given.Compose != "":
		return compose.Build{Context: given.Context, Path: given.Compose, Texts: given.ComposeTexts, Env: given.ComposeEnv, Args: given.BuildArgs}, nil
	case given.Dockerfile != "":
		return dockerfile.Build{Name: given.DockerfileName, Text: given.Dockerfile, Context: given.Context, Args: given.BuildArgs, Target: given.Target}, nil
	case given.Context+given.Target != "" || len(given.BuildArgs)+len(given.Secrets)+len(given.ComposeEnv)+len(given.ComposeTexts) > 0:
		return nil, errdefs.Invalid.Errorf("context, target, build_args, secrets, compose_env and compose_texts need a dockerfile that is not empty, or compose")
	}
	return nil, nil
}

type buildLogInput struct {
	Tag    string `path:"tag"`
	Offset int64  `query:"offset" minimum:"0" doc:"That of the last line that was read"`
}

func (h buildHandlers) buildLog(ctx context.Context, in *buildLogInput) (*huma.StreamResponse, error) {
	followed, err := h.builds.Latest(ctx, in.Tag)
	if err == nil {
		err = followed.Log.CheckOffset(in.Offset)
	}
	if err != nil {
		return nil, err
	}
	return &huma.StreamResponse{Body: func(reply huma.Context) {
		reply.SetHeader("Content-Type", linesType)
		reply.SetStatus(http.StatusOK)
		w := reply.BodyWriter()
		lines := json.NewEncoder(w)
		for offset := in.Offset; ; {
			w.(http.Flusher).Flush()
			event := nextBuildEvent(ctx, followed, offset)
			if offset = event.Offset; lines.Encode(event) != nil || event.Type != api.BuildLog {
				return
			}
		}
	}}, nil
}

func nextBuildEvent(ctx context.Context, followed *build.Build, offset int64) api.BuildEvent {
	if text, next, _ := followed.Log.Read(ctx, offset); text != "" {
		return api.BuildEvent{Type: api.BuildLog, Text: text, Offset: next}
	}
	result, err := followed.Wait(ctx)
	if err != nil {
		failure := server.ToAPI(err)
		return api.BuildEvent{Type: api.BuildError, Error: failure.Message, Code: failure.Code}
	}
	return api.BuildEvent{Type: api.BuildDone, Snapshot: new(encodeSnapshot(result.Summary))}
}

// matchTimeout bounds the work that one request's patterns can cause.
const matchTimeout = 30 * time.Second

// matchIgnored gives every client the command line's reading of an ignore file.
func matchIgnored(ctx context.Context, in *body[api.IgnoreRequest]) (result api.IgnoreResult, err error) {
	text, err := document.Text(in.Body.File)
	if err != nil {
		return result, errdefs.Invalid.Errorf("the ignore file: %w", err)
	}
	matcher, err := filetree.ParseIgnore(text)
	if err != nil {
		return result, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, matchTimeout, errdefs.TooLarge.Errorf("the ignore file has too many patterns to match in %s", matchTimeout))
	defer cancel()
	result = api.IgnoreResult{Ignored: make([]bool, len(in.Body.Paths)), Exceptions: matcher.Exclusions()}
	for i, name := range in.Body.Paths {
		if err := guest.CheckPath("paths", name); err != nil {
			return result, err
		} else if ctx.Err() != nil {
			return result, context.Cause(ctx)
		}
		if result.Ignored[i], err = matcher.MatchesOrParentMatches(name); err != nil {
			return result, errdefs.Invalid.Errorf("the patterns of files to ignore: %w", err)
		}
	}
	return result, nil
}
