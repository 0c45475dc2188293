package build

import (
	"context"
	"log/slog"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/store"
	"github.com/forkd/forkd/core/snapshot"
	"github.com/forkd/forkd/core/tenant"
)

// keptFor is how long the steps of a build that did not succeed wait for another try.
const keptFor = 24 * time.Hour

// keptSteps references, for each tag and stage, the last step of a build that has not succeeded. A snapshot keeps its own.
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
	Stage string    `json:"stage,omitempty"`
	Step  string    `json:"step"`
	Until time.Time `json:"until"`
}

func (k keptStep) key() string { return strings.TrimSpace(tenant.Key(k.Owner, k.Tag) + " " + k.Stage) }

func (k keptStep) ref() snapshot.Ref { return snapshot.Ref{Snapshot: k.Step} }

func openKeptSteps(records *store.Store, catalog *snapshot.Catalog) (*keptSteps, error) {
	k := &keptSteps{catalog: catalog, byTag: map[string]keptStep{}}
	k.records = store.NewTable(records, "build_steps", keptStep.key)
	all, err := k.records.All()
	for _, step := range all {
		catalog.Retain(step.ref())
		k.byTag[step.key()] = step
	}
	return k, err
}

// keep references an acquired step in place of the stage's last.
func (k *keptSteps) keep(ctx context.Context, tag, stage, id string) error {
	k.mu.Lock()
	defer k.mu.Unlock()
	step := keptStep{Owner: tenant.Caller(ctx), Tag: tag, Stage: stage, Step: id, Until: time.Now().Add(keptFor)}
	if err := k.records.Put(step); err != nil {
		return err
	}
	k.catalog.Retain(step.ref())
	k.catalog.Release(ctx, k.byTag[step.key()].ref())
	k.byTag[step.key()] = step
	return nil
}

// drop is for the caller's tag.
func (k *keptSteps) drop(ctx context.Context, tag string) (found bool) {
	return k.dropWhere(ctx, func(step keptStep) bool { return step.Owner == tenant.Caller(ctx) && step.Tag == tag })
}

// dropWhere frees the space first, since a record cannot go while the disk is full. One that stays references nothing.
func (k *keptSteps) dropWhere(ctx context.Context, match func(keptStep) bool) (found bool) {
	k.mu.Lock()
	defer k.mu.Unlock()
	for key, step := range k.byTag {
		if !match(step) {
			continue
		}
		found = true
		delete(k.byTag, key)
		k.catalog.Release(ctx, step.ref())
		if err := k.records.Delete(key); err != nil {
			slog.Warn("forgetting a build's steps", "tag", step.Tag, "error", err)
		}
	}
	return found
}
