package cli

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/errdefs"
)

func followBuild(ctx context.Context, daemon connection, request api.SnapshotRequest) (api.Snapshot, error) {
	request.Wait = new(false)
	built, err := daemon.CreateSnapshot(ctx, request)
	if err != nil {
		return built, err
	}
	if built, err = daemon.FollowBuild(ctx, request.Tag, buildLog{}); ctx.Err() != nil {
		note(fmt.Sprintf("the build carries on: `forkd build-log %s` follows it, and `forkd rmi %[1]s` stops it and deletes the tag", request.Tag))
	}
	return built, err
}

// buildLog keeps a guest's output from steering the terminal.
type buildLog struct{}

func (buildLog) Write(text []byte) (int, error) {
	_, err := os.Stderr.WriteString(plainText(escapeSequence.ReplaceAllString(string(text), ""), "\n\r\t"))
	return len(text), err
}

// escapeSequence matches colours and moves of the cursor, whose remains would be noise.
var escapeSequence = regexp.MustCompile("\x1b\\[[0-9;?]*[A-Za-z]")

// showingBuild runs a call that may have to wait for a shipped template's first build, or for
// a snapshot to be remade for this host, and shows the log of that. A quick call asks nothing more.
func showingBuild[Reply any](ctx context.Context, daemon connection, tag string, call func() (Reply, error)) (Reply, error) {
	following, stop := context.WithCancel(ctx)
	var shown sync.WaitGroup
	defer shown.Wait()
	defer stop()
	shown.Go(func() {
		for ticks, done := time.Tick(time.Second), false; !done; {
			select {
			case <-ticks:
				done = showBuild(following, daemon, tag)
			case <-following.Done():
				done = true
			}
		}
	})
	return call()
}

// showBuild returns false if a build of the tag may be about to begin.
func showBuild(ctx context.Context, daemon connection, tag string) (done bool) {
	snapshots, _ := daemon.Snapshots(ctx)
	at := slices.IndexFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == tag })
	switch {
	case at < 0:
		return !template.IsShipped(tag)
	case snapshots[at].Status == api.StatusWriting && template.IsShipped(tag):
		note("building the template " + tag + ", which is done once")
	case !snapshots[at].Stale:
		return true
	}
	_, err := daemon.FollowBuild(ctx, tag, buildLog{})
	return !errors.Is(err, errdefs.NotFound)
}
