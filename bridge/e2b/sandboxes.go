package e2b

import (
	"cmp"
	"context"
	"encoding/json"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/engine"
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

func (p *controlPlane) sandboxRoutes() {
	for prefix, timeout := range map[string]int64{"": briefTimeout, "/v2": usualTimeout} {
		route(p.control, "POST "+prefix+"/sandboxes", func(w http.ResponseWriter, r *http.Request, in createRequest) (reply, error) {
			return p.createOnce(w, r, in, timeout)
		})
		route(p.control, "GET "+prefix+"/sandboxes", p.list)
		onSandbox(p, "POST "+prefix+"/sandboxes/{id}/connect", func(r *http.Request, record sandbox.Record, in connectRequest) (reply, error) {
			return p.connect(r, record, in, timeout)
		})
	}
	onSandbox(p, "POST /sandboxes/{id}/resume", func(r *http.Request, record sandbox.Record, in connectRequest) (reply, error) {
		if record.State == sandbox.Running {
			return reply{}, errdefs.Conflict.Errorf("sandbox %s is running already", record.ID)
		}
		return p.connect(r, record, in, briefTimeout)
	})
	onSandbox(p, "GET /sandboxes/{id}", func(r *http.Request, record sandbox.Record, _ none) (reply, error) {
		return reply{http.StatusOK, p.detail(r, record)}, nil
	})
	route(p.control, "DELETE /sandboxes/{id}", func(_ http.ResponseWriter, r *http.Request, _ none) (reply, error) {
		return noContent, p.Engine.Sandboxes.Kill(r.Context(), r.PathValue("id"))
	})
	onSandbox(p, "POST /sandboxes/{id}/timeout", p.setTimeout)
	onSandbox(p, "POST /sandboxes/{id}/pause", p.pause)
	onSandbox(p, "POST /sandboxes/{id}/fork", p.fork)
	onSandbox(p, "GET /sandboxes/{id}/metrics", p.metrics)
	onSandbox(p, "PUT /sandboxes/{id}/network", p.setNetwork)
}

// onSandbox adds a route of the control plane. E2B has no state for a sandbox that has failed, so that is not found.
func onSandbox[In any](p *controlPlane, pattern string, handle func(*http.Request, sandbox.Record, In) (reply, error)) {
	route(p.control, pattern, func(_ http.ResponseWriter, r *http.Request, in In) (reply, error) {
		record, err := p.Engine.Sandboxes.Record(r.Context(), r.PathValue("id"))
		if err != nil {
			return reply{}, err
		} else if record.State == sandbox.Failed {
			return reply{}, errdefs.NotFound.Errorf("sandbox %s has failed, and `forkd restart` can boot its disk: %s", record.ID, record.Reason)
		}
		return handle(r, record, in)
	})
}

// createOnce is for the SDKs that retry under a key.
func (p *controlPlane) createOnce(w http.ResponseWriter, r *http.Request, in createRequest, timeout int64) (reply, error) {
	if r.Header.Get(api.IdempotencyKey) == "" {
		return p.create(r, in, timeout)
	}
	request, _ := json.Marshal([]any{r.URL.Path, audit.Of(r.Context()).TokenID, in})
	return reply{}, p.ServeOnce(w, r, request, func(w http.ResponseWriter, r *http.Request) {
		answer, err := p.create(r, in, timeout)
		answer.send(w, r, err)
	}, func(sent *idempotency.Reply) bool { return sent.Status == http.StatusCreated })
}

func (p *controlPlane) create(r *http.Request, in createRequest, timeout int64) (reply, error) {
	spec := sandbox.Request{Count: 1, Env: in.EnvVars}
	ttl, err := ttlOf(in.Timeout, timeout)
	if err == nil {
		spec.Settings, err = in.Network.settings(in.AllowInternetAccess)
	}
	if in.IAM != nil {
		err = unsupported("iam")
	}
	if err != nil {
		return reply{}, err
	}
	for _, each := range in.VolumeMounts {
		spec.Volumes = append(spec.Volumes, volume.Mount{Name: each.Name, Path: each.Path})
	}
	spec.TTL, spec.Labels = ttl, in.Metadata
	spec.Lifecycle = &sandbox.Lifecycle{RunningOnly: true, Pause: in.AutoPause, WakeOnTraffic: in.AutoResume.Enabled, BootAfterDeadline: isOff(in.AutoPauseMemory)}
	children, err := p.Engine.Spawn(r.Context(), tagOf(in.TemplateID), spec, engine.SpawnOptions{BuildWait: buildPatience})
	if err != nil {
		return reply{}, err
	}
	audit.Of(r.Context()).Created = []string{children[0].ID}
	return reply{http.StatusCreated, p.created(r, children[0].Record)}, nil
}

func wake(ctx context.Context, sandboxes sandbox.Service, record sandbox.Record, boot bool) error {
	_, err := sandboxes.Resume(ctx, record.ID, sandbox.ResumeOptions{Boot: boot || record.Lifecycle.Boot})
	return err
}

// connect never shortens a running sandbox's life.
func (p *controlPlane) connect(r *http.Request, record sandbox.Record, in connectRequest, timeout int64) (reply, error) {
	ttl, err := ttlOf(in.Timeout, timeout)
	status, asleep := http.StatusOK, record.State == sandbox.Paused
	if err == nil && in.AutoPause != nil && *in.AutoPause != record.Lifecycle.Pause {
		err = unsupported("changing autoPause")
	}
	if err == nil && asleep {
		status, err = http.StatusCreated, wake(r.Context(), p.Engine.Sandboxes, record, isOff(in.Memory))
	}
	if err == nil && record.TTL > 0 && ((asleep && record.Lifecycle.RunningOnly) || time.Until(record.ExpiresAt) < *ttl) {
		_, err = p.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{TTL: ttl})
	}
	return reply{status, p.created(r, record)}, err
}

func (p *controlPlane) setTimeout(r *http.Request, record sandbox.Record, in timeoutRequest) (reply, error) {
	if record.State != sandbox.Running { // which older SDKs take as the sign to resume it
		return reply{}, errdefs.NotFound.Errorf("sandbox %s is paused: connect to it first", record.ID)
	} else if in.Timeout == nil {
		return reply{}, errdefs.Invalid.Errorf("timeout is required")
	}
	ttl, err := ttlOf(in.Timeout, 0)
	if err == nil {
		_, err = p.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{TTL: ttl})
	}
	return noContent, err
}

func (p *controlPlane) pause(r *http.Request, record sandbox.Record, in memoryRequest) (reply, error) {
	if record.State == sandbox.Paused {
		return reply{}, errdefs.Conflict.Errorf("sandbox %s is paused already", record.ID)
	}
	_, err := p.Engine.Sandboxes.Pause(r.Context(), record.ID)
	if record.Lifecycle.Boot = isOff(in.Memory); err == nil && record.Lifecycle.Boot {
		_, err = p.Engine.Sandboxes.Update(r.Context(), record.ID, sandbox.Settings{Lifecycle: &record.Lifecycle})
	}
	return noContent, err
}

// fork gives all or none. Its default timeout is the SDKs', since newer ones leave theirs out.
func (p *controlPlane) fork(r *http.Request, record sandbox.Record, in forkRequest) (reply, error) {
	count := *cmp.Or(in.Count, new(1))
	ttl, err := ttlOf(in.Timeout, usualTimeout)
	if err != nil {
		return reply{}, err
	} else if count < 1 || count > maxForks {
		return reply{}, errdefs.Invalid.Errorf("count is %d, and must be from 1 to %d", count, maxForks)
	}
	children, err := p.Engine.Sandboxes.Fork(r.Context(), record.ID, sandbox.Request{Count: count, Settings: sandbox.Settings{TTL: ttl}})
	var forks []map[string]created
	for _, child := range children {
		forks = append(forks, map[string]created{"sandbox": p.created(r, child.Record)})
		audit.Of(r.Context()).Created = append(audit.Of(r.Context()).Created, child.ID)
	}
	return reply{http.StatusCreated, forks}, err
}
