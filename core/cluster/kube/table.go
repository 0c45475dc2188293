package kube

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/client-go/dynamic"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	callTimeout = 10 * time.Second
	// swaps is how often a change is tried against others'.
	swaps = 40
)

// Table is the records of one kind, with a cache of them that every call brings up to date.
// Nobody may alter a value that it has returned.
type Table[T any] struct {
	// OnChange is called when the cached value of a key has changed. Set it before the first call.
	OnChange func(key string)

	kind    Kind
	objects dynamic.ResourceInterface
	cache   cache[T]
}

// NewTable returns a table with an empty cache. The client's Resync and Watch cover it if isWatched.
func NewTable[T any](c *Client, kind Kind, isWatched bool) *Table[T] {
	t := &Table[T]{kind: kind, objects: c.api.Resource(kind.resource).Namespace(c.Namespace), OnChange: func(string) {}}
	if t.cache.entries = map[string]entry[T]{}; isWatched {
		c.watched = append(c.watched, t)
	}
	return t
}

func failure(err error) error {
	switch {
	case err == nil:
		return nil
	case apierrors.IsForbidden(err), apierrors.IsUnauthorized(err), apierrors.IsNotFound(err):
		return errdefs.Unavailable.Errorf("the Kubernetes API server refused, as it does when the manifests of configs/kubernetes were not applied: %.400s", err)
	}
	return errdefs.Unavailable.Errorf("the Kubernetes API server is away: %.400s", err)
}

// isMissing tells an object that does not exist from a kind that does not.
func isMissing(err error, name string) bool {
	status, ok := errors.AsType[*apierrors.StatusError](err)
	return ok && apierrors.IsNotFound(err) && status.ErrStatus.Details != nil && status.ErrStatus.Details.Name == name && !apierrors.IsUnexpectedServerError(err)
}

func (t *Table[T]) fetch(ctx context.Context, key string) (*unstructured.Unstructured, *T, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	name, before := t.kind.nameOf(key), t.cache.get(key).version
	object, err := t.objects.Get(ctx, name, meta.GetOptions{})
	if isMissing(err, name) {
		t.notify(key, t.cache.tombstone(key, before))
		return nil, nil, nil
	} else if err != nil {
		return nil, nil, failure(err)
	}
	value, err := t.note(object)
	return object, value, err
}

func (t *Table[T]) note(object *unstructured.Unstructured) (*T, error) {
	key, value, err := decode[T](t.kind, object)
	if value != nil {
		t.notify(key, t.cache.put(key, entry[T]{versionOf(object), value}, false))
	}
	return value, err
}

func (t *Table[T]) notify(key string, changed bool) {
	if changed {
		t.OnChange(key)
	}
}

// Get asks the server. The value is nil if there is none.
func (t *Table[T]) Get(ctx context.Context, key string) (*T, error) {
	_, value, err := t.fetch(ctx, key)
	return value, err
}

// Cached is Get from the cache.
func (t *Table[T]) Cached(key string) *T { return t.cache.get(key).value }

// All returns the whole cache.
func (t *Table[T]) All() map[string]*T { return t.cache.all() }

// Change is compare-and-swap. edit gets the record as it is, or nil, and returns a new one, nil to
// delete it, or the same to leave it. It may be called again. After an error the change may have been made.
func (t *Table[T]) Change(ctx context.Context, key string, edit func(*T) (*T, error)) (*T, error) {
	for attempt := 1; ; attempt++ {
		object, current, err := t.fetch(ctx, key)
		if err != nil {
			return nil, err
		}
		next, err := edit(current)
		if err != nil || next == current {
			return current, err
		}
		err = t.write(ctx, key, object, next)
		if raced := apierrors.IsConflict(err) || apierrors.IsAlreadyExists(err) || isMissing(err, t.kind.nameOf(key)); !raced || attempt == swaps {
			return next, failure(err)
		}
		time.Sleep(rand.N(time.Duration(attempt) * 5 * time.Millisecond))
	}
}

// Update is Change for a record that exists. edit gets a shallow copy, and reports whether to write it.
func (t *Table[T]) Update(ctx context.Context, key string, edit func(*T) bool) (*T, error) {
	return t.Change(ctx, key, func(current *T) (*T, error) {
		if current != nil {
			if next := *current; edit(&next) {
				return &next, nil
			}
		}
		return current, nil
	})
}

// Delete removes a record if it is chosen as it is then. A nil function chooses any.
func (t *Table[T]) Delete(ctx context.Context, key string, chosen func(*T) bool) error {
	_, err := t.Change(ctx, key, func(current *T) (*T, error) {
		if current != nil && chosen != nil && !chosen(current) {
			return current, nil
		}
		return nil, nil
	})
	return err
}

func (t *Table[T]) write(ctx context.Context, key string, object *unstructured.Unstructured, value *T) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if value == nil {
		unchanged := &meta.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}
		if err = t.objects.Delete(ctx, object.GetName(), meta.DeleteOptions{Preconditions: unchanged}); err == nil {
			t.notify(key, t.cache.tombstone(key, versionOf(object)))
		}
		return err
	}
	isNew := object == nil
	if isNew {
		object = &unstructured.Unstructured{Object: map[string]any{}}
	}
	if err = t.kind.encode(object, key, value); err == nil && isNew {
		object, err = t.objects.Create(ctx, object, meta.CreateOptions{})
	} else if err == nil {
		object, err = t.objects.Update(ctx, object, meta.UpdateOptions{})
	}
	if err == nil {
		_, err = t.note(object)
	}
	return err
}

// IsCordoned reports whether Kubernetes keeps new pods off a node. One that it does not know is not.
func (c *Client) IsCordoned(ctx context.Context, node string) (bool, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	object, err := c.api.Resource(schema.GroupVersionResource{Version: "v1", Resource: "nodes"}).Get(ctx, node, meta.GetOptions{ResourceVersion: "0"})
	if isMissing(err, node) {
		return false, nil
	} else if err != nil {
		return false, failure(err)
	}
	cordoned, _, _ := unstructured.NestedBool(object.Object, "spec", "unschedulable")
	return cordoned, nil
}
