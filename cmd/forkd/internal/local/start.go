package local

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/ctxutil"
	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/config/datadir"
)

const (
	// ExitBusy is the exit status of a daemon whose data directory another forkd has.
	ExitBusy = 75

	healthTimeout = 2 * time.Second
	pollInterval  = 20 * time.Millisecond
	busyInterval  = 500 * time.Millisecond
	// startTimeout allows for a set-up that has the data directory.
	startTimeout = 10 * time.Minute
)

// Progress receives short lines on long work.
type Progress func(line string)

// Daemon is a local daemon that answers.
type Daemon struct {
	URL string `json:"url"`
	// TokenFile is empty for a daemon of another data directory.
	TokenFile string `json:"token_file,omitempty"`
	Pid       int    `json:"pid,omitempty"`
}

// Client uses token if there is one, and otherwise the token file.
func (d *Daemon) Client(token string) (*client.Client, error) {
	if token == "" {
		var err error
		if token, err = datadir.ReadToken(filepath.Dir(d.TokenFile)); err != nil {
			return nil, fmt.Errorf("reading the daemon's token: %w", err)
		}
	}
	return client.New(d.URL, token)
}

// Find returns the data directory's daemon, or nil. For a caller that has a token
// of its own, any daemon on the configured address will do.
func Find(ctx context.Context, cfg config.Config, haveToken bool) *Daemon {
	// Whoever has taken a dead daemon's port must not be sent the token.
	if address, err := datadir.ReadAddress(cfg.DataDir); err == nil && isAlive(address.Pid) && answers(ctx, address.URL) {
		return &Daemon{URL: address.URL, Pid: address.Pid, TokenFile: datadir.TokenPath(cfg.DataDir)}
	}
	scheme := "http"
	if cfg.TLSCert != "" {
		scheme = "https"
	}
	if url := localURL(scheme, cfg.Listen); haveToken && !strings.HasSuffix(url, ":0") && answers(ctx, url) {
		return &Daemon{URL: url}
	}
	return nil
}

// isAlive counts a zombie as dead: in a container, nobody may ever reap it.
func isAlive(pid int) bool {
	arguments, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
	return len(arguments) > 0
}

func answers(ctx context.Context, url string) bool {
	ctx, cancel := context.WithTimeout(ctx, healthTimeout)
	defer cancel()
	c, err := client.New(url, "")
	if err != nil {
		return false
	}
	health, _ := c.Health(ctx)
	return health.OK
}

// Start runs a daemon in the background, as `forkd serve` with serveArgs, and
// waits for it. If another gets the data directory first, it returns that one.
func Start(ctx context.Context, cfg config.Config, serveArgs []string, progress Progress) (*Daemon, error) {
	if _, err := engineOptions(cfg); err != nil {
		return nil, err
	}
	if err := fetchVMM(ctx, cfg, progress); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeoutCause(ctx, startTimeout,
		fmt.Errorf("no daemon has come up in %s; see %s", startTimeout, datadir.LogPath(cfg.DataDir)))
	defer cancel()
	for tries := 0; ; tries++ {
		daemon, err := startOnce(ctx, cfg, serveArgs)
		if !errors.Is(err, errBusy) {
			return daemon, err
		}
		if tries == 2 {
			progress("waiting for another forkd that is using " + cfg.DataDir)
		}
		if err := ctxutil.Sleep(ctx, busyInterval); err != nil {
			return nil, err
		}
		if daemon := Find(ctx, cfg, false); daemon != nil {
			return daemon, nil
		}
	}
}

var errBusy = errors.New("another forkd has the data directory")

func startOnce(ctx context.Context, cfg config.Config, serveArgs []string) (*Daemon, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	newDir := !fsutil.Exists(cfg.DataDir)
	if err := os.MkdirAll(cfg.DataDir, 0o700); err != nil {
		return nil, fmt.Errorf("creating the data directory: %w", err)
	}
	log, err := os.OpenFile(datadir.LogPath(cfg.DataDir), os.O_RDWR|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		return nil, err
	}
	defer log.Close()
	logged, _ := log.Seek(0, io.SeekEnd)

	cmd := exec.Command(self, append([]string{"serve"}, serveArgs...)...)
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Setsid: true}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	exited := make(chan error, 1)
	go func() { exited <- cmd.Wait() }()
	for {
		if daemon := Find(ctx, cfg, false); daemon != nil {
			return daemon, nil
		}
		select {
		case <-time.After(pollInterval):
		case <-ctx.Done():
			_ = cmd.Process.Signal(syscall.SIGTERM)
			return nil, context.Cause(ctx)
		case exit := <-exited:
			if failure, ok := errors.AsType[*exec.ExitError](exit); ok && failure.ExitCode() == ExitBusy {
				return nil, errBusy
			}
			said, _ := io.ReadAll(io.NewSectionReader(log, logged, 1<<16))
			if logged == 0 {
				_ = os.Remove(log.Name())
				if newDir {
					_ = os.Remove(cfg.DataDir)
				}
			}
			return nil, errors.New("the daemon did not start: " + strings.TrimPrefix(strings.TrimSpace(string(said)), "forkd: "))
		}
	}
}

// AwaitExit returns once a daemon that was told to stop has ended.
func (d *Daemon) AwaitExit(ctx context.Context) error {
	return Poll(ctx, func() (bool, error) { return !isAlive(d.Pid) && (d.Pid != 0 || !answers(ctx, d.URL)), nil })
}

// Poll asks ready until it says yes or fails, or until ctx ends.
func Poll(ctx context.Context, ready func() (bool, error)) error {
	for {
		if done, err := ready(); done || err != nil {
			return err
		} else if err := ctxutil.Sleep(ctx, pollInterval); err != nil {
			return err
		}
	}
}
