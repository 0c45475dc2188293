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

// Table is the records of one kind, with a copy of them that every call brings up to date.
// Nobody may alter a value that it has returned.
type Table[T any] struct {
	// OnChange is called when the copy of a key has changed. Set it before the first call.
	OnChange func(key string)

	kind    Kind
	objects dynamic.ResourceInterface
	copies  copies[T]
}

// NewTable returns a table with an empty copy.
func NewTable[T any](c *Client, kind Kind) *Table[T] {
	return &Table[T]{kind: kind, objects: c.api.Resource(kind.resource).Namespace(c.Namespace), OnChange: func(string) {}}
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
	name, before := t.kind.nameOf(key), t.copies.versionOf(key)
	object, err := t.objects.Get(ctx, name, meta.GetOptions{})
	if isMissing(err, name) {
		t.tell(key, t.copies.bury(key, before))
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
		t.tell(key, t.copies.put(key, versionOf(object), value))
	}
	return value, err
}

func (t *Table[T]) tell(key string, changed bool) {
	if changed {
		t.OnChange(key)
	}
}

// Get asks the server. The value is nil if there is none.
func (t *Table[T]) Get(ctx context.Context, key string) (*T, error) {
	_, value, err := t.fetch(ctx, key)
	return value, err
}

// Cached is Get from the copy.
func (t *Table[T]) Cached(key string) *T { return t.copies.get(key) }

// All returns the whole copy.
func (t *Table[T]) All() map[string]*T { return t.copies.all() }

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

func (t *Table[T]) write(ctx context.Context, key string, object *unstructured.Unstructured, value *T) (err error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	if value == nil {
		unchanged := &meta.Preconditions{UID: new(object.GetUID()), ResourceVersion: new(object.GetResourceVersion())}
		if err = t.objects.Delete(ctx, object.GetName(), meta.DeleteOptions{Preconditions: unchanged}); err == nil {
			t.tell(key, t.copies.bury(key, versionOf(object)))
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
