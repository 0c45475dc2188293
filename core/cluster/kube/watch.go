package kube

import (
	"context"
	"log/slog"
	"strconv"
	"sync"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/watch"

	"github.com/forkd/forkd/core/base/ctxutil"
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

// Reload reads the whole table into the cache. A record that cannot be read fails it, since that must not pass for missing.
func (t *Table[T]) Reload(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 6*callTimeout)
	defer cancel()
	listed := map[string]entry[T]{}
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
				listed[key] = entry[T]{versionOf(&page.Items[i]), value}
			}
		}
		if options.Continue = page.GetContinue(); options.Continue == "" {
			for _, key := range t.cache.replace(listed, versionOf(page)) {
				t.OnChange(key)
			}
			return nil
		}
	}
}

// watched is a Table of any type.
type watched interface {
	resync(context.Context) error
	follow(context.Context)
}

// Resync reloads the watched tables, from a server that may have been restored from a backup and have lower versions.
func (c *Client) Resync(ctx context.Context) (err error) {
	for i := 0; i < len(c.watched) && err == nil; i++ {
		err = c.watched[i].resync(ctx)
	}
	return err
}

// Watch keeps their caches up to date, after a Resync and until stop has returned.
func (c *Client) Watch(ctx context.Context) (stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	var watches sync.WaitGroup
	for _, table := range c.watched {
		watches.Go(func() { table.follow(ctx) })
	}
	return func() { cancel(); watches.Wait() }
}

func (t *Table[T]) resync(ctx context.Context) error {
	t.cache.forgetVersions()
	return t.Reload(ctx)
}

func (t *Table[T]) follow(ctx context.Context) {
	for ctx.Err() == nil {
		err := t.watch(ctx)
		if ctxutil.Sleep(ctx, watchDelay) != nil {
			return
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
		LabelSelector: member, ResourceVersion: strconv.FormatUint(t.cache.syncedTo(), 10), AllowWatchBookmarks: true, TimeoutSeconds: new(int64(watchSecs)),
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
		} else if event.Type == watch.Deleted {
			value = nil
		}
		t.notify(key, t.cache.put(key, entry[T]{versionOf(object), value}, true)) // a bookmark has no key, and only moves the version on
	}
	return nil
}
