package uffd

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/base/fsutil"
)

var errReleased = errors.New("the guest's memory was released")

// source is one instance's socket, and the goroutine that serves the VMM that calls there.
type source struct {
	path string
	view *view
	// served ends, with the reason, when the source fails or is stopped.
	served  context.Context
	cancel  func()
	stopped chan struct{}
}

func openSource(path string, view *view, sets *workingSets) (*source, error) {
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return nil, err
	}
	listener, err := fsutil.Listen(path)
	if err != nil {
		return nil, err
	}
	held, release := context.WithCancelCause(context.Background())
	served, fail := context.WithCancelCause(held)
	s := &source{path: path, view: view, served: served, cancel: func() { release(errReleased) }, stopped: make(chan struct{})}
	go func() {
		defer close(s.stopped)
		faults, regions, err := awaitVMM(held, listener, view.size)
		if faults != nil {
			// Open even after a failure: without its last descriptor, the guest would read zeros.
			defer faults.close()
		}
		if err == nil {
			err = serve(held, faults, regions, view, sets)
		}
		if err != nil {
			fail(fmt.Errorf("the guest's page faults cannot be served: %w", err))
		}
		<-held.Done()
	}()
	return s, nil
}

// serve returns nil if the VMM has ended or the source was stopped.
func serve(held context.Context, faults *faultFD, regions regions, view *view, sets *workingSets) error {
	defer context.AfterFunc(held, faults.close)()
	pager := newPager(held, faults, regions, view, sets)
	defer pager.lazyLayers.close()
	err := pager.run()
	if held.Err() != nil || errors.Is(err, unix.ESRCH) {
		pager.recording.finish()
		return nil
	}
	pager.recording.abandon()
	return err
}

func (s *source) stop() {
	s.cancel()
	<-s.stopped
}
