package kube

import (
	"context"
	"log/slog"
	"strconv"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"
)

const (
	pageSize = 500
	// watchSecs ends a watch whose connection has died in silence.
	watchSecs  = 300
	watchDelay = time.Second
)

// versionOf relies on resource versions being numbers that rise, which Kubernetes promises within a kind.
func versionOf(object interface{ GetResourceVersion() string }) uint64 {
	version, _ := strconv.ParseUint(object.GetResourceVersion(), 10, 64)
	return version
}

// Reload reads the whole table into the copy. A record that cannot be read fails it, since that must not pass for missing.
func (t *Table[T]) Reload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 6*callTimeout)
	defer cancel()
	listed := map[string]copied[T]{}
	for options := (meta.ListOptions{LabelSelector: member, Limit: pageSize}); ; {
		page, err := t.objects.List(ctx, options)
		if err != nil {
			return failure(err)
		}
		for i := range page.Items {
			key, value, err := decode[T](t.kind, &page.Items[i])
			if err != nil {
				return err
			} else if value != nil {
				listed[key] = copied[T]{versionOf(&page.Items[i]), value}
			}
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			for _, key := range t.copies.replace(listed, versionOf(page)) {
				t.OnChange(key)
			}
			return nil
		}
	}
}

// Forget is for before a Reload from a server that may have been restored from a backup, whose versions are lower.
func (t *Table[T]) Forget() { t.copies.forgetVersions() }

// Follow keeps the copy up to date, after a Reload and until ctx ends.
func (t *Table[T]) Follow(ctx context.Context) {
	for ctx.Err() == nil {
		err := t.watch(ctx)
		select {
		case <-ctx.Done():
			return
		case <-time.After(watchDelay):
		}
		if apierrors.IsResourceExpired(err) || apierrors.IsGone(err) {
			err = t.Reload(ctx)
		}
		if err != nil {
			slog.Debug("following Kubernetes objects", "kind", t.kind.name, "error", err)
		}
	}
}

func (t *Table[T]) watch(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, watchSecs*time.Second+callTimeout)
	defer cancel()
	events, err := t.objects.Watch(ctx, meta.ListOptions{
		LabelSelector: member, ResourceVersion: strconv.FormatUint(t.copies.completeTo(), 10), AllowWatchBookmarks: true, TimeoutSeconds: new(int64(watchSecs)),
	})
	if err != nil {
		return err
	}
	defer events.Stop()
	for event := range events.ResultChan() {
		object, ok := event.Object.(*unstructured.Unstructured)
		if !ok || event.Type == watch.Error {
			return apierrors.FromObject(event.Object)
		}
		key, value, err := decode[T](t.kind, object)
		if err != nil {
			slog.Error("following Kubernetes objects", "error", err)
		} else if value != nil && event.Type == watch.Deleted {
			t.tell(key, t.copies.remove(key, versionOf(object)))
		} else if value != nil {
			t.tell(key, t.copies.put(key, versionOf(object), value))
		}
		t.copies.advance(versionOf(object))
	}
	return nil
}
