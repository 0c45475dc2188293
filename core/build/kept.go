package build

import (
	"context"
	"log/slog"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

// keptFor is how long the steps of a build that did not succeed wait for another try.
const keptFor = 24 * time.Hour

// keptSteps holds, for each tag, the last step of a build that has not succeeded. A snapshot keeps its own.
type keptSteps struct {
	catalog *snapshot.Catalog
	records store.Table[keptStep]

	mu sync.Mutex
	// byTag is filed by keptStep.key.
	byTag map[string]keptStep
}

type keptStep struct {
	Owner string    `json:"owner,omitempty"`
	Tag   string    `json:"tag"`
	Step  string    `json:"step"`
	Until time.Time `json:"until"`
}

func (k keptStep) key() string { return tenant.Key(k.Owner, k.Tag) }

func (k keptStep) hold() snapshot.Ref { return snapshot.Ref{Snapshot: k.Step} }

func openKeptSteps(records *store.Store, catalog *snapshot.Catalog) (*keptSteps, error) {
	k := &keptSteps{catalog: catalog, byTag: map[string]keptStep{}}
	k.records = store.NewTable(records, "build_steps", keptStep.key)
	all, err := k.records.All()
	for _, step := range all {
		catalog.Retain(step.hold())
		k.byTag[step.key()] = step
	}
	return k, err
}

// keep takes a held step in place of the tag's last.
func (k *keptSteps) keep(ctx context.Context, tag, id string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	step := keptStep{Owner: tenant.Caller(ctx), Tag: tag, Step: id, Until: time.Now().Add(keptFor)}
	if err := k.records.Put(step); err != nil {
		return err
	}
	k.catalog.Retain(step.hold())
	k.catalog.Release(ctx, k.byTag[step.key()].hold())
	k.byTag[step.key()] = step
	return nil
}

func (k *keptSteps) drop(ctx context.Context, tag string) (found bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	step, found := k.byTag[tenant.Key(tenant.Caller(ctx), tag)]
	if found {
		k.remove(ctx, step)
	}
	return found
}

func (k *keptSteps) expire(ctx context.Context, now time.Time) {
	k.dropWhere(ctx, func(step keptStep) bool { return now.After(step.Until) })
}

func (k *keptSteps) dropWhere(ctx context.Context, match func(keptStep) bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, step := range k.byTag {
		if match(step) {
			k.remove(ctx, step)
		}
	}
}

// remove frees the space first, since the record cannot go while the disk is full. One that stays holds nothing.
func (k *keptSteps) remove(ctx context.Context, step keptStep) {
	delete(k.byTag, step.key())
	k.catalog.Release(ctx, step.hold())
	if err := k.records.Delete(step.key()); err != nil {
		slog.Warn("forgetting a build's steps", "tag", step.Tag, "error", err)
	}
}
