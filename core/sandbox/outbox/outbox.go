// Package outbox releases the actions that a guest has queued, each at most once unless told otherwise.
//
// An item is on disk as unknown before it leaves, so a crash can lose its outcome but never repeats it.
package outbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// Format is the newest version of an item's file.
	Format = 1
	// Remembered is how many released items a ledger keeps.
	Remembered = 256
)

// Outcome is how far an item has come.
type Outcome string

// The outcomes.
const (
	Queued Outcome = "queued"
	// Sent means that the server has answered, with whatever status, or that the message is the caller's.
	Sent Outcome = "sent"
	// Failed means that nothing was sent.
	Failed Outcome = "failed"
	// Unknown means that it may have arrived.
	Unknown Outcome = "unknown"
)

// Item is an HTTP request, or without a URL a message in JSON.
type Item struct {
	Format  int               `json:"format"`
	Key     string            `json:"key"`
	Method  string            `json:"method,omitempty"`
	URL     string            `json:"url,omitempty"`
	Headers map[string]string `json:"headers,omitempty"`
	Body    []byte            `json:"body,omitempty"`

	Outcome  Outcome   `json:"outcome"`
	Attempts int       `json:"attempts"`
	At       time.Time `json:"at"`
	Status   int       `json:"status,omitempty"`
	Error    string    `json:"error,omitempty"`
}

// ItemOf takes one that has been checked.
func ItemOf(queued *wire.OutboxItem) Item {
	return Item{
		Format: Format, Key: queued.GetKey(), Outcome: Queued,
		Method: queued.GetMethod(), URL: queued.GetUrl(), Headers: queued.GetHeaders(), Body: queued.GetBody(),
	}
}

// Ledger is the directory with one sandbox's released items. One call at a time may change it.
type Ledger string

// Find reports false for an item that was never released, or has been forgotten.
func (l Ledger) Find(key string) (item Item, found bool, err error) {
	if !wire.IsKey(key) {
		return item, false, nil
	}
	if err = fsutil.ReadJSON(filepath.Join(string(l), key), &item); errors.Is(err, os.ErrNotExist) {
		return item, false, nil
	} else if item.Format > Format {
		err = errdefs.Unsupported.Errorf("the outbox has format %d and this forkd reads %d: upgrade forkd", item.Format, Format)
	}
	return item, err == nil, err
}

// List returns the oldest first.
func (l Ledger) List() (items []Item, err error) {
	keys, err := fsutil.Names(string(l))
	for _, key := range keys {
		item, found, failure := l.Find(key)
		if err = cmp.Or(err, failure); found {
			items = append(items, item)
		}
	}
	slices.SortFunc(items, func(a, b Item) int { return a.At.Compare(b.At) })
	return items, err
}

// Release sends an item, whatever became of it before.
func (l Ledger) Release(ctx context.Context, item Item, sender Sender) (Item, error) {
	dir, path, mayHaveArrived := string(l), filepath.Join(string(l), item.Key), item.Outcome == Unknown
	item.Outcome, item.Attempts, item.At, item.Status = Unknown, item.Attempts+1, time.Now().UTC(), 0
	if item.Error = "it is on its way, or the daemon ended before it had the answer"; item.URL == "" {
		item.Outcome, item.Error = Sent, ""
	}
	if !fsutil.Exists(dir) {
		if err := cmp.Or(os.MkdirAll(dir, 0o700), fsutil.Sync(filepath.Dir(dir)), fsutil.Sync(filepath.Dir(filepath.Dir(dir)))); err != nil {
			return item, err
		}
	}
	if err := fsutil.WriteJSON(path, item); err != nil || item.URL == "" {
		return item, err
	}
	// It is seen through, whatever becomes of the caller.
	if sender.send(context.WithoutCancel(ctx), &item); mayHaveArrived && item.Outcome == Failed {
		item.Outcome = Unknown
	}
	return item, fsutil.WriteJSON(path, item)
}

// Trim forgets the oldest items.
func (l Ledger) Trim() error {
	if keys, err := fsutil.Names(string(l)); len(keys) <= Remembered {
		return err
	}
	items, err := l.List()
	for _, item := range items[:max(0, len(items)-Remembered)] {
		err = cmp.Or(err, os.Remove(filepath.Join(string(l), item.Key)))
	}
	return err
}
