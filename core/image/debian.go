package image

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/url"
	"os"
	"os/exec"
	"slices"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/errdefs"
)

const debianSuite = "bookworm"

// pythonOfSuite has the releases that an image can be made of.
var pythonOfSuite = map[string]string{debianSuite: "python3.11", "trixie": "python3.13"}

func (o Options) suite() string { return cmp.Or(o.Suite, debianSuite) }

// stopGrace is how long mmdebstrap has to clean up before it is killed.
var stopGrace = 3 * time.Second

// bootstrap runs mmdebstrap with a recipe's options and hands consume the tar
// stream. What consume made is good only if bootstrap returns nil.
func (s *Store) bootstrap(ctx context.Context, opts Options, subject string, recipe []string, consume func(io.Reader) error) error {
	sources, err := aptSources(opts.DebianMirror, opts.suite())
	if err != nil {
		return err
	}
	b, err := findBuilder(os.Geteuid())
	if err != nil {
		return err
	}
	log := &buildLog{report: func(step string) { opts.report(subject + ": " + step) }}
	var runErr, consumeErr error
	err = s.withToolbox(ctx, opts, func(tools toolbox) error {
		_, scratch := tools.scratch()
		cmd := tools.command([]string{"TMPDIR=" + scratch}, "mmdebstrap", slices.Concat(
			[]string{"--mode=" + b.mode, "--format=tar", "--architectures=amd64", "--verbose", "--keyring=" + debianKeyring},
			recipe, []string{opts.suite(), "-"}, sources)...)
		if cmd.Stderr = log; b.privateMounts {
			cmd.SysProcAttr.Unshareflags = syscall.CLONE_NEWNS
		}
		runErr, consumeErr = runPiped(ctx, cmd, consume)
		return nil
	})
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case err != nil:
		return err
	case runErr != nil:
		return log.class().Errorf("could not build the %s: mmdebstrap: %w\n%s", subject, runErr, log.cause())
	case consumeErr != nil:
		return fmt.Errorf("could not build the %s: %w", subject, consumeErr)
	}
	return nil
}

// runPiped feeds the output of cmd, which leads a process group, to consume. It
// stops the group when ctx ends or consume gives up; the latter is no runErr.
func runPiped(ctx context.Context, cmd *exec.Cmd, consume func(io.Reader) error) (runErr, consumeErr error) {
	cmd.WaitDelay = stopGrace
	reader, err := cmd.StdoutPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return err, nil
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var supervisor sync.WaitGroup
	supervisor.Go(func() { superviseGroup(ctx, cmd.Process.Pid) })
	defer context.AfterFunc(ctx, func() { reader.Close() })()

	output := &endNoticer{source: reader}
	if consumeErr = consume(output); consumeErr == nil {
		// Tar pads its output, and the writer must not meet a closed pipe.
		_, consumeErr = io.Copy(io.Discard, output)
	}
	gaveUp := consumeErr != nil && !output.ended
	if gaveUp {
		stop()
	}
	supervisor.Wait()
	if runErr = cmd.Wait(); gaveUp {
		runErr = nil
	}
	return runErr, consumeErr
}

// superviseGroup waits for a process group's leader to end, and leaves no member behind.
func superviseGroup(ctx context.Context, pid int) {
	exited := make(chan struct{})
	go func() {
		defer close(exited)
		// Left unreaped, the leader keeps the group's id from being reused.
		for errors.Is(unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil), unix.EINTR) {
			continue
		}
	}()
	select {
	case <-exited:
	case <-ctx.Done():
		// The leader only waits for its workers, so all must hear the signal.
		_ = unix.Kill(-pid, unix.SIGTERM)
		select {
		case <-exited:
		case <-time.After(stopGrace):
		}
	}
	_ = unix.Kill(-pid, unix.SIGKILL)
	<-exited
}

// endNoticer tells a stream that was cut short from a reader that gave up.
type endNoticer struct {
	source io.Reader
	ended  bool
}

func (r *endNoticer) Read(p []byte) (int, error) {
	n, err := r.source.Read(p)
	r.ended = r.ended || err == io.EOF
	return n, err
}

// aptSources spells out a mirror's three suites. Given a bare URL, mmdebstrap
// would leave out the security suite, which is where the kernel is.
func aptSources(mirror, suite string) ([]string, error) {
	if mirror == "" {
		return nil, nil
	}
	parsed, err := url.Parse(mirror)
	if err != nil || parsed.Host == "" || (parsed.Scheme != "http" && parsed.Scheme != "https") || strings.ContainsAny(mirror, " \t#") {
		return nil, errdefs.Invalid.Errorf("the Debian mirror %q is not an http or https URL", mirror)
	}
	mirror = strings.TrimRight(mirror, "/")
	return []string{
		fmt.Sprintf("deb %s %s main", mirror, suite),
		fmt.Sprintf("deb %s %s-updates main", mirror, suite),
		fmt.Sprintf("deb %s-security %s-security main", mirror, suite),
	}, nil
}
