package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/errdefs"
)

// model has the history of each sandbox and snapshot by its name: the writes that it must hold, in memory and on disk.
type model struct{ sandboxes, snapshots map[string]string }

func (m model) clone() model { return model{maps.Clone(m.sandboxes), maps.Clone(m.snapshots)} }

// actor is a client that checks each of its calls against a model of what it owns.
type actor struct {
	*client.Client
	model
	name  string
	ids   map[string]string
	names int
}

func newActor(c *client.Client, name string) *actor {
	return &actor{Client: c, name: name, model: model{map[string]string{}, map[string]string{}}}
}

// move is a call, and the model after it. It changes the history of no sandbox but the one that it touches.
type move struct {
	what, touches string
	after         model
	call          func(context.Context) error
}

func (a *actor) newName() string {
	a.names++
	return fmt.Sprint(a.name, "-", a.names)
}

func (a *actor) labels(name string) map[string]string {
	return map[string]string{"actor": a.name, "name": name}
}

func failure[Reply any](_ Reply, err error) error { return err }

// spawn takes "" for the parent.
func (a *actor) spawn(tag string) move {
	name, after := a.newName(), a.clone()
	if after.sandboxes[name] = a.snapshots[tag]; tag == "" {
		tag = "python"
	}
	return move{"spawn", name, after, func(ctx context.Context) error {
		return failure(a.Spawn(ctx, api.SpawnRequest{SnapshotTag: tag, ChildOptions: api.ChildOptions{Labels: a.labels(name)}}))
	}}
}

func (a *actor) fork(source string) move {
	name, after := a.newName(), a.clone()
	after.sandboxes[name] = a.sandboxes[source]
	return move{"fork", name, after, func(ctx context.Context) error {
		return failure(a.Fork(ctx, a.ids[source], api.ChildOptions{Labels: a.labels(name)}))
	}}
}

func (a *actor) write(name string) move {
	word, after := a.newName()+",", a.clone()
	after.sandboxes[name] += word
	code := fmt.Sprintf("history = globals().get('history', '') + %q\nwith open('/srv/history', 'a') as file: file.write(%[1]q); file.flush(); __import__('os').fsync(file)", word)
	return move{"write", name, after, func(ctx context.Context) error {
		return failure(a.Eval(ctx, a.ids[name], api.EvalRequest{Code: code, TimeoutSecs: new(0.0)}))
	}}
}

func (a *actor) branch(name string) move {
	tag, after := a.newName(), a.clone()
	after.snapshots[tag] = a.sandboxes[name]
	return move{"branch", name, after, func(ctx context.Context) error {
		return failure(a.Branch(ctx, a.ids[name], api.BranchRequest{Tag: tag}))
	}}
}

func (a *actor) rollback(name, tag string) move {
	after := a.clone()
	after.sandboxes[name] = a.snapshots[tag]
	return move{"rollback", name, after, func(ctx context.Context) error { return failure(a.Rollback(ctx, a.ids[name], tag)) }}
}

// pause touches nothing, since a look at its history would wake it.
func (a *actor) pause(name string) move {
	return move{"pause", "", a.model, func(ctx context.Context) error { return failure(a.Pause(ctx, a.ids[name])) }}
}

func (a *actor) resume(name string) move {
	return move{"resume", name, a.model, func(ctx context.Context) error { return failure(a.Resume(ctx, a.ids[name])) }}
}

func (a *actor) kill(name string) move {
	after := a.clone()
	delete(after.sandboxes, name)
	return move{"kill", name, after, func(ctx context.Context) error { return a.Kill(ctx, a.ids[name]) }}
}

func (a *actor) compact(tag string) move {
	to, after := a.newName(), a.clone()
	after.snapshots[to] = a.snapshots[tag]
	return move{"compact", "", after, func(ctx context.Context) error { return failure(a.Compact(ctx, tag, to)) }}
}

// unpack takes a pack of a snapshot with this history.
func (a *actor) unpack(pack []byte, history string) move {
	tag, after := a.newName(), a.clone()
	after.snapshots[tag] = history
	return move{"unpack", "", after, func(ctx context.Context) error {
		return failure(a.Unpack(ctx, bytes.NewReader(pack), client.UnpackOptions{Tag: tag}))
	}}
}

func (a *actor) delete(tag string) move {
	after := a.clone()
	delete(after.snapshots, tag)
	return move{"delete", "", after, func(ctx context.Context) error { return a.DeleteSnapshot(ctx, tag, client.DeleteOptions{Force: true}) }}
}

func sortedNames(histories map[string]string) []string { return slices.Sorted(maps.Keys(histories)) }

func describeState(sandboxes, snapshots []string, history string) string {
	return fmt.Sprintf("sandboxes %v, snapshots %v, history %q", sandboxes, snapshots, history)
}

func (m model) describe(touched string) string {
	return describeState(sortedNames(m.sandboxes), sortedNames(m.snapshots), m.sandboxes[touched]+"|"+m.sandboxes[touched])
}

// readHistory gets the disk's from the disk, and not from the guest's cache.
const readHistory = `import os
with open('/srv/history', 'a+') as file:
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED); file.seek(0)
    print(globals().get('history', ''), file.read(), sep='|', end='')`

// observe describes what the daemon has, as a model describes itself.
func (a *actor) observe(ctx context.Context, touched string) (string, error) {
	sandboxes, sandboxesErr := a.Sandboxes(ctx, "actor="+a.name)
	snapshots, snapshotsErr := a.Snapshots(ctx)
	if err := errors.Join(sandboxesErr, snapshotsErr); err != nil {
		return "", err
	}
	var names, tags []string
	a.ids = map[string]string{}
	for _, sandbox := range sandboxes {
		if names, a.ids[sandbox.Labels["name"]] = append(names, sandbox.Labels["name"]), sandbox.ID; sandbox.State == "failed" {
			return "a sandbox has failed: " + text(sandbox.Reason), nil
		}
	}
	for _, snapshot := range snapshots {
		if strings.HasPrefix(snapshot.Tag, a.name+"-") {
			tags = append(tags, snapshot.Tag)
		}
	}
	history := api.EvalResult{Stdout: "|"}
	if id := a.ids[touched]; id != "" {
		var err error
		if history, err = a.Eval(ctx, id, api.EvalRequest{Code: readHistory, TimeoutSecs: new(0.0)}); err != nil {
			return "", err
		}
	}
	return describeState(slices.Sorted(slices.Values(names)), slices.Sorted(slices.Values(tags)), history.Stdout+text(history.Error)), nil
}

// settle requires that a move which was acknowledged is there, and that one which was refused is whole or absent.
func (a *actor) settle(m move, refusal error) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	found, err := a.observe(ctx, m.touches)
	// A conflict is the answer to a look that a dying daemon had begun.
	for (errors.Is(err, errdefs.Unavailable) || errors.Is(err, errdefs.Conflict)) && ctx.Err() == nil {
		time.Sleep(100 * time.Millisecond)
		found, err = a.observe(ctx, m.touches)
	}
	switch {
	case err != nil:
		return fmt.Errorf("%s: looking after %s: %w", a.name, m.what, err)
	case errors.Is(refusal, context.DeadlineExceeded):
		return fmt.Errorf("%s: %s hung", a.name, m.what)
	case found == m.after.describe(m.touches):
		a.model = m.after
	case refusal == nil || found != a.describe(m.touches):
		return fmt.Errorf("%s: %s, whose error was %q:\nbefore: %s\nafter:  %s\nfound:  %s", a.name, m.what, fmt.Sprint(refusal), a.describe(m.touches), m.after.describe(m.touches), found)
	}
	return nil
}

func (m move) try() error {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return m.call(ctx)
}

// must is for a move while nothing is being killed.
func (a *actor) must(m move) error {
	if err := m.try(); err != nil {
		return fmt.Errorf("%s: %s: %w", a.name, m.what, err)
	}
	return a.settle(m, nil)
}

// retire checks every history, and removes all that the actor owns.
func (a *actor) retire() error {
	for _, tag := range sortedNames(a.snapshots) {
		if err := errors.Join(a.must(a.spawn(tag)), a.must(a.delete(tag))); err != nil {
			return err
		}
	}
	for _, name := range sortedNames(a.sandboxes) {
		if err := errors.Join(a.must(a.resume(name)), a.must(a.kill(name))); err != nil {
			return err
		}
	}
	return nil
}
