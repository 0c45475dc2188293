package firecracker

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"syscall"
	"time"

	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/operations"
	openapi "github.com/go-openapi/runtime/client"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// api is a connection to one Firecracker, for one plugin call.
//
// It uses the SDK's generated client and not its Machine, which turns seccomp
// off, ties the VM to a context, polls slowly and cannot adopt a process.
type api struct {
	http *http.Client
}

// newAPI connects at the first call, unless the VMM has ended by then.
func newAPI(socket string, ended <-chan struct{}) api {
	connect := func(ctx context.Context, _, _ string) (net.Conn, error) { return dial(ctx, socket, ended) }
	return api{&http.Client{Transport: &http.Transport{DialContext: connect}}}
}

func (a api) Close() error {
	a.http.CloseIdleConnections()
	return nil
}

// dial waits for a Firecracker that has only just started: it cannot inherit its socket.
func dial(ctx context.Context, socket string, ended <-chan struct{}) (net.Conn, error) {
	for delay := 100 * time.Microsecond; ; delay = min(delay+delay/4, 5*time.Millisecond) {
		conn, err := fsutil.DialUnix(ctx, socket)
		if !errors.Is(err, syscall.ENOENT) && !errors.Is(err, syscall.ECONNREFUSED) {
			return conn, err
		}
		select {
		case <-time.After(delay):
		case <-ended:
			return nil, err
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

func (a api) sdk() *operations.Client {
	return operations.New(openapi.NewWithClient("firecracker", "/", []string{"http"}, a.http), nil)
}

// send serves the calls that the SDK lacks, and those whose failure needs a class.
func (a api) send(ctx context.Context, method, path string, body, result any) error {
	var encoded bytes.Buffer
	if body != nil {
		if err := json.NewEncoder(&encoded).Encode(body); err != nil {
			return err
		}
	}
	request, err := http.NewRequestWithContext(ctx, method, "http://firecracker"+path, &encoded)
	if err != nil {
		return err
	}
	response, err := a.http.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	reply, err := io.ReadAll(io.LimitReader(response.Body, vmm.MaxReply))
	switch {
	case err != nil:
		return err
	case response.StatusCode >= http.StatusMultipleChoices:
		return fault(path, reply)
	case result != nil:
		return json.Unmarshal(reply, result)
	}
	return nil
}

func fault(path string, reply []byte) error {
	failure := models.Error{FaultMessage: string(reply)}
	_ = json.Unmarshal(reply, &failure)
	class := errdefs.Internal
	if bytes.Contains(reply, fmt.Appendf(nil, "(os error %d)", int(syscall.ENOSPC))) {
		class = errdefs.DiskFull
	}
	return class.Errorf("Firecracker refused %s: %s", path, failure.FaultMessage)
}

func (a api) paused(ctx context.Context) (bool, error) {
	var info models.InstanceInfo
	err := a.send(ctx, http.MethodGet, "/", nil, &info)
	return info.State != nil && *info.State == models.InstanceInfoStatePaused, err
}

func (a api) setState(ctx context.Context, state string) error {
	return a.send(ctx, http.MethodPatch, "/vm", models.VM{State: &state}, nil)
}

func (a api) createSnapshot(ctx context.Context, kind, state, memory string) error {
	return a.send(ctx, http.MethodPut, "/snapshot/create", models.SnapshotCreateParams{SnapshotType: kind, SnapshotPath: &state, MemFilePath: &memory}, nil)
}
