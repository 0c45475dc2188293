package e2b

import (
	"cmp"
	"context"
	"crypto/rand"
	"maps"
	mathrand "math/rand/v2"
	"strings"
	"sync"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/tenant"
)

// What the daemon holds for one sandbox's polled watchers.
const maxWatchers, maxUnreadBytes = 32, 4 << 20

type watchRequest struct {
	Path         string `json:"path"`
	Recursive    bool   `json:"recursive"`
	IncludeEntry bool   `json:"includeEntry"`
}

type watcherRequest struct {
	WatcherID string `json:"watcherId"`
}

type fileEvent struct {
	Name  string `json:"name"`
	Type  string `json:"type"`
	Entry *entry `json:"entry,omitempty"`
}

var eventTypes = map[wire.FileChange]string{
	wire.FileChange_FILE_CHANGE_CREATED: "EVENT_TYPE_CREATE", wire.FileChange_FILE_CHANGE_MODIFIED: "EVENT_TYPE_WRITE",
	wire.FileChange_FILE_CHANGE_REMOVED: "EVENT_TYPE_REMOVE", wire.FileChange_FILE_CHANGE_MOVED_AWAY: "EVENT_TYPE_RENAME",
	wire.FileChange_FILE_CHANGE_ATTRIBUTES: "EVENT_TYPE_CHMOD",
}

// watch calls each with nil once it has begun, and again for each Flush of the job. It ends only with an error.
func (g *guestServer) watch(ctx context.Context, c call, in watchRequest, job uint64, each func(*fileEvent) error) error {
	dir, err := g.statDir(ctx, c, in.Path)
	if err != nil {
		return err
	}
	return g.onFile(ctx, c, dir.Path, func(client *guest.Client, target guest.Path) error {
		return client.WatchAs(ctx, job, target, in.Recursive, func(change *wire.FileEvent) error {
			kind, name := eventTypes[change.GetChange()], string(change.GetPath())
			if change.GetChange() == wire.FileChange_FILE_CHANGE_READY {
				return each(nil)
			} else if kind == "" {
				return errdefs.Unavailable.Errorf("events were lost, since too many came at once")
			}
			described := &fileEvent{Name: cmp.Or(strings.TrimPrefix(strings.TrimPrefix(name, dir.Path), "/"), "."), Type: kind}
			if in.IncludeEntry {
				if file, err := g.stat(ctx, c, name); err == nil {
					described.Entry = &file
				}
			}
			return each(described)
		})
	})
}

// watcher keeps a watch's events until they are polled.
type watcher struct {
	job  uint64
	life context.Context
	stop context.CancelCauseFunc
	// polling is held through a poll, which caughtUp then tells that all earlier events have come.
	polling  sync.Mutex
	caughtUp chan struct{}

	mu     sync.Mutex
	unread []*fileEvent
	bytes  int
}

func (g *guestServer) addWatcher(c call, id string, w *watcher) error {
	g.watching.Lock()
	defer g.watching.Unlock()
	own := g.watchers.All()
	maps.DeleteFunc(own, func(key string, _ *watcher) bool { return !strings.HasPrefix(key, c.key("")) })
	if len(own) >= maxWatchers {
		return errdefs.OverQuota.Errorf("the sandbox has its limit of %d watchers", maxWatchers)
	}
	g.watchers.Put(c.key(id), w)
	return nil
}

func (g *guestServer) findWatcher(c call, id string) (*watcher, error) {
	if found := g.watchers.Get(c.key(id)); found != nil {
		return found, nil
	}
	return nil, errdefs.NotFound.Errorf("watcher %.80s not found: it was stopped, its directory is gone, it had over %d MiB of unread events, or the daemon has restarted", id, maxUnreadBytes>>20)
}

func (g *guestServer) watchRoutes() {
	streaming(g, filesystemService+"WatchDir", event{"keepalive": event{}}, func(ctx context.Context, c call, in watchRequest, send func(event) error) error {
		return g.watch(ctx, c, in, 0, func(change *fileEvent) error {
			if change == nil {
				return send(event{"start": event{}})
			}
			return send(event{"filesystem": change})
		})
	})
	unary(g, filesystemService+"CreateWatcher", g.createWatcher)
	unary(g, filesystemService+"GetWatcherEvents", g.poll)
	unary(g, filesystemService+"RemoveWatcher", func(_ context.Context, c call, in watcherRequest) (none, error) {
		w, err := g.findWatcher(c, in.WatcherID)
		if err == nil {
			w.stop(nil)
			g.watchers.Take(c.key(in.WatcherID))
		}
		return none{}, err
	})
}

func (g *guestServer) createWatcher(ctx context.Context, c call, in watchRequest) (watcherRequest, error) {
	w, id := &watcher{job: mathrand.Uint64() | 1, caughtUp: make(chan struct{}, 1)}, rand.Text()
	if err := g.addWatcher(c, id, w); err != nil {
		return watcherRequest{}, err
	}
	w.life, w.stop = context.WithCancelCause(tenant.As(g.Lifetime, tenant.Caller(ctx)))
	go func() {
		defer g.watchers.Take(c.key(id))
		w.stop(g.watch(w.life, c, in, w.job, w.keep))
	}()
	err := w.await(ctx)
	if err != nil {
		w.stop(err)
	}
	return watcherRequest{id}, err
}

func (w *watcher) keep(change *fileEvent) error {
	if change == nil {
		select {
		case w.caughtUp <- struct{}{}:
		default:
		}
		return nil
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.bytes += bytesOfEntry + len(change.Name); change.Entry != nil {
		w.bytes += len(change.Entry.Path) + len(change.Entry.SymlinkTarget) + min(1, len(change.Entry.Metadata))*maxMetadataBytes
	}
	if w.unread = append(w.unread, change); w.bytes > maxUnreadBytes {
		return errdefs.TooLarge.Errorf("the watcher has over %d MiB of unread events", maxUnreadBytes>>20)
	}
	return nil
}

func (w *watcher) await(ctx context.Context) error {
	select {
	case <-w.caughtUp:
		return nil
	case <-w.life.Done():
		return context.Cause(w.life)
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

// poll gives every event from before it was called.
func (g *guestServer) poll(ctx context.Context, c call, in watcherRequest) (map[string][]*fileEvent, error) {
	w, err := g.findWatcher(c, in.WatcherID)
	if err != nil {
		return nil, err
	}
	w.polling.Lock()
	defer w.polling.Unlock()
	select {
	case <-w.caughtUp: // for a poll that gave up
	default:
	}
	err = g.onFile(ctx, c, "", func(client *guest.Client, _ guest.Path) error { return client.FlushWatch(ctx, w.job) })
	if err == nil {
		err = w.await(ctx)
	}
	if err != nil {
		return nil, err
	}
	w.mu.Lock()
	defer w.mu.Unlock()
	events := append([]*fileEvent{}, w.unread...)
	w.unread, w.bytes = nil, 0
	return map[string][]*fileEvent{"events": events}, nil
}
