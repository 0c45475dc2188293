package cli

import (
	"context"
	"fmt"
	"os"
	"regexp"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/template"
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

// showingFirstBuild runs a call that builds a shipped template if it is missing, and shows that build's log.
func showingFirstBuild[Reply any](ctx context.Context, daemon connection, tag string, call func() (Reply, error)) (Reply, error) {
	if !template.IsShipped(tag) {
		return call()
	}
	if snapshots, err := daemon.Snapshots(ctx); err != nil || slices.ContainsFunc(snapshots, func(s api.Snapshot) bool { return s.Tag == tag && s.Status == api.StatusReady }) {
		return call()
	}
	note("building the template " + tag + ", which is done once")
	following, stop := context.WithCancel(ctx)
	var shown sync.WaitGroup
	defer shown.Wait()
	defer stop()
	shown.Go(func() {
		// Until the call has begun the build, the log is missing or is an older one's.
		for ticks := time.Tick(200 * time.Millisecond); following.Err() == nil; <-ticks {
			if building, _ := hasSnapshot(following, daemon, tag); building {
				_, _ = daemon.FollowBuild(following, tag, buildLog{})
				return
			}
		}
	})
	return call()
}
