package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"strings"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant/audit"
	"github.com/forkd/forkd/core/tenant/idempotency"
	"github.com/forkd/forkd/core/volume"
)

const (
	// The timeouts of a request that has none, in seconds: on the first routes, and on those of version 2.
	briefTimeout, usualTimeout = 15, 300
	maxTimeout                 = 315_360_000
	maxForks                   = 100
	// buildPatience is within the SDKs' limit of a minute for a request.
	buildPatience = 45 * time.Second
)

type createRequest struct {
	TemplateID          string            `json:"templateID"`
	Timeout             *int64            `json:"timeout"`
	Metadata            map[string]string `json:"metadata"`
	EnvVars             map[string]string `json:"envVars"`
	AllowInternetAccess *bool             `json:"allow_internet_access"`
	AutoPause           bool              `json:"autoPause"`
	AutoPauseMemory     *bool             `json:"autoPauseMemory"`
	AutoResume          struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	Network      network `json:"network"`
	VolumeMounts []mount `json:"volumeMounts"`
	IAM          any     `json:"iam"`
	// Every sandbox is secured, and the SDK starts its MCP gateway itself, with a command.
	Secure *bool           `json:"secure"`
	MCP    json.RawMessage `json:"mcp"`
}

type mount struct {
	Name string `json:"name"`
	Path string `json:"path"`
}

type timeoutRequest struct {
	Timeout *int64 `json:"timeout"`
}

type connectRequest struct {
	timeoutRequest
	Memory    *bool `json:"memory"`
	AutoPause *bool `json:"autoPause"`
}

type forkRequest struct {
	timeoutRequest
	Count *int `json:"count"`
}

type memoryRequest struct {
	Memory *bool `json:"memory"`
}

func isOff(given *bool) bool { return given != nil && !*given }

// ttlOf gives an instant for 0, which in core is never.
func ttlOf(seconds *int64, otherwise int64) (*time.Duration, error) {
	if seconds == nil {
		seconds = &otherwise
	} else if *seconds < 0 || *seconds > maxTimeout {
		return nil, errdefs.Invalid.Errorf("timeout is %d, and must be from 0 to %d seconds", *seconds, maxTimeout)
	}
	return new(max(time.Duration(*seconds)*time.Second, 1)), nil
}

func (b *Bridge) sandboxRoutes() {
	for prefix, timeout := range map[string]int64{"": briefTimeout, "/v2": usualTimeout} {
		route(b, b.control, "POST "+prefix+"/sandboxes", func(_ http.ResponseWriter, r *http.Request, in createRequest) (reply, error) {
			return b.createOnce(r, in, timeout)
		})
		route(b, b.control, "GET "+prefix+"/sandboxes", b.list)
		onSandbox(b, "POST "+prefix+"/sandboxes/{id}/connect", func(r *http.Request, record sandbox.Record, in connectRequest) (reply, error) {
			return b.connect(r, record, in, timeout)
		})
	}
	onSandbox(b, "POST /sandboxes/{id}/resume", func(r *http.Request, record sandbox.Record, in connectRequest) (reply, error) {
		if record.State == sandbox.Running {
			return reply{}, errdefs.Conflict.Errorf("sandbox %s is running already", record.ID)
		}
		return b.connect(r, record, in, briefTimeout)
	})
	onSandbox(b, "GET /sandboxes/{id}", func(r *http.Request, record sandbox.Record, _ none) (reply, error) {
		return reply{http.StatusOK, b.detail(r, record)}, nil
	})
	route(b, b.control, "DELETE /sandboxes/{id}", func(_ http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		return noContent, b.Engine.Sandboxes.Kill(r.Context(), r.PathValue("id"))
	})
	onSandbox(b, "POST /sandboxes/{id}/timeout", b.setTimeout)
	onSandbox(b, "POST /sandboxes/{id}/pause", b.pause)
	onSandbox(b, "POST /sandboxes/{id}/fork", b.fork)
	onSandbox(b, "GET /sandboxes/{id}/metrics", b.metrics)
	onSandbox(b, "PUT /sandboxes/{id}/network", b.setNetwork)
}

// onSandbox adds a route of the control plane. E2B has no state for a sandbox that has failed, so that is not found.
func onSandbox[In any](b *Bridge, pattern string, handle func(*http.Request, sandbox.Record, In) (reply, error)) {
	route(b, b.control, pattern, func(_ http.ResponseWriter, r *http.Request, in In) (reply, error) {
		record, err := b.Engine.Sandboxes.Record(r.Context(), r.PathValue("id"))
		if err != nil {
			return reply{}, err
		} else if record.State == sandbox.Failed {
			return reply{}, errdefs.NotFound.Errorf("sandbox %s has failed, and `forkd restart` can boot its disk: %s", record.ID, record.Reason)
		}
		return handle(r, record, in)
	})
}

// createOnce is for the SDKs that retry under a key.
func (b *Bridge) createOnce(r *http.Request, in createRequest, timeout int64) (answer reply, err error) {
	key := r.Header.Get(api.IdempotencyKey)
	if key == "" {
		return b.create(r, in, timeout)
	}
	request, _ := json.Marshal([]any{r.URL.Path, audit.Of(r.Context()).TokenID, in})
	earlier, refusal := b.Engine.Calls.Do(r.Context(), key, request, func(ctx context.Context) *idempotency.Reply {
		if answer, err = b.create(r.WithContext(ctx), in, timeout); err != nil {
			return nil
		}
		body, _ := json.Marshal(answer.body)
		return &idempotency.Reply{Status: answer.status, Body: body}
	})
	if earlier != nil {
		answer = reply{earlier.Status, json.RawMessage(earlier.Body)}
	}
	return answer, cmp.Or(refusal, err)
}

func (b *Bridge) create(r *http.Request, in createRequest, timeout int64) (reply, error) {
	spec := sandbox.Request{Count: 1, Env: in.EnvVars}
	ttl, err := ttlOf(in.Timeout, timeout)
	if err == nil {
		spec.Settings, err = in.Network.settings(in.AllowInternetAccess)
	}
	if in.IAM != nil {
		err = unsupported("iam")
	}
	tag := tagOf(in.TemplateID)
	if err == nil {
		err = b.ensure(r.Context(), tag)
	}
	if err != nil {
		return reply{}, err
	}
	for _, each := range in.VolumeMounts {
		spec.Volumes = append(spec.Volumes, volume.Mount{Name: each.Name, Path: each.Path})
	}
	spec.TTL, spec.Labels = ttl, in.Metadata
	spec.Lifecycle = &sandbox.Lifecycle{RunningOnly: true, Pause: in.AutoPause, WakeOnTraffic: in.AutoResume.Enabled, BootAfterDeadline: isOff(in.AutoPauseMemory)}
	children, err := b.Engine.Sandboxes.Spawn(r.Context(), tag, spec)
	if err != nil {
		return reply{}, err
	}
	audit.Of(r.Context()).Created = []string{children[0].ID}
	return reply{http.StatusCreated, b.created(r, children[0].Record)}, nil
}

// tagOf drops the version that E2B's names may end in, if that is the default one.
func tagOf(name string) string { return strings.TrimSuffix(name, ":default") }

// ensure says why before the SDK gives up. The build goes on.
func (b *Bridge) ensure(ctx context.Context, tag string) error {
	waiting, cancel := context.WithTimeout(ctx, buildPatience)
	defer cancel()
	err := b.Engine.Builds.Ensure(waiting, tag)
	if err != nil && errors.Is(waiting.Err(), context.DeadlineExceeded) {
		return errdefs.Unavailable.Errorf("the template %s is being built for its first use, which takes minutes: try again, or wait with `forkd run --tag %[1]s -- true`", tag)
	}
	return err
}

func (b *Bridge) wake(ctx context.Context, record sandbox.Record, boot bool) error {
	_, err := b.Engine.Sandboxes.Resume(ctx, record.ID, sandbox.ResumeOptions{Boot: boot || record.Lifecycle.Boot})
	return err
}

// connect never shortens a running sandbox's life.
func (b *Bridge) connect(r *http.Request, record sandbox.Record, in connectRequest, timeout int64) (reply, error) {
	ttl, err := ttlOf(in.Timeout, timeout)
	status, asleep := http.StatusOK, record.State == sandbox.Paused
	if err == nil && in.AutoPause != nil && *in.AutoPause != record.Lifecycle.Pause {
		err = unsupported("changing autoPause")
	}
	if err == nil && asleep {
		status, err = http.StatusCreated, b.wake(r.Context(), record, isOff(in.Memory))
	}
	if err == nil && record.TTL > 0 && ((asleep && record.Lifecycle.RunningOnly) || time.Until(record.ExpiresAt) < *ttl) {
		_, err = b.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{TTL: ttl})
	}
	return reply{status, b.created(r, record)}, err
}

func (b *Bridge) setTimeout(r *http.Request, record sandbox.Record, in timeoutRequest) (reply, error) {
	if record.State != sandbox.Running { // which older SDKs take as the sign to resume it
		return reply{}, errdefs.NotFound.Errorf("sandbox %s is paused: connect to it first", record.ID)
	} else if in.Timeout == nil {
		return reply{}, errdefs.Invalid.Errorf("timeout is required")
	}
	ttl, err := ttlOf(in.Timeout, 0)
	if err == nil {
		_, err = b.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{TTL: ttl})
	}
	return noContent, err
}

func (b *Bridge) pause(r *http.Request, record sandbox.Record, in memoryRequest) (reply, error) {
	if record.State == sandbox.Paused {
		return reply{}, errdefs.Conflict.Errorf("sandbox %s is paused already", record.ID)
	}
	_, err := b.Engine.Sandboxes.Pause(r.Context(), record.ID)
	if record.Lifecycle.Boot = isOff(in.Memory); err == nil && record.Lifecycle.Boot {
		_, err = b.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{Lifecycle: &record.Lifecycle})
	}
	return noContent, err
}

// fork gives all or none. Its default timeout is the SDKs', since newer ones leave theirs out.
func (b *Bridge) fork(r *http.Request, record sandbox.Record, in forkRequest) (reply, error) {
	count := *cmp.Or(in.Count, new(1))
	ttl, err := ttlOf(in.Timeout, usualTimeout)
	if err != nil {
		return reply{}, err
	} else if count < 1 || count > maxForks {
		return reply{}, errdefs.Invalid.Errorf("count is %d, and must be from 1 to %d", count, maxForks)
	}
	children, err := b.Engine.Sandboxes.Fork(r.Context(), record.ID, sandbox.Request{Count: count, Settings: sandbox.Settings{TTL: ttl}})
	var forks []map[string]created
	for _, child := range children {
		forks = append(forks, map[string]created{"sandbox": b.created(r, child.Record)})
		audit.Of(r.Context()).Created = append(audit.Of(r.Context()).Created, child.ID)
	}
	return reply{http.StatusCreated, forks}, err
}
