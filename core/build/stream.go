package build

import (
	"bufio"
	"context"
	"errors"
	"io"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

// pipe gives read what write writes, and fails with write's error if that is the cause.
func pipe(write func(io.Writer) error, read func(io.Reader) error) error {
	errUnread := errdefs.Unavailable.Errorf("the guest stopped reading")
	reader, writer := io.Pipe()
	written := make(chan error, 1)
	go func() {
		buffered := bufio.NewWriterSize(writer, wire.MaxData)
		err := write(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		writer.CloseWithError(err)
		written <- err
	}()
	err := read(reader)
	reader.CloseWithError(errUnread)
	if writeErr := <-written; writeErr != nil && (err == nil || !errors.Is(writeErr, errUnread)) {
		return writeErr
	}
	return err
}

// extract unpacks in the guest the tar that write gives.
func extract(ctx context.Context, g *guest.Client, dir string, options guest.ExtractOptions, write func(io.Writer) error) error {
	return pipe(write, func(archive io.Reader) error {
		err := g.Extract(ctx, guest.Path{Name: dir}, archive, options)
		if errors.Is(err, errdefs.DiskFull) {
			return errGuestFull
		}
		return err
	})
}

// receive keeps the tar that write gives as an upload of the job's owner, and so within the same limits. Settle it when done.
func (j *job) receive(write func(io.Writer) error) (id string, err error) {
	err = pipe(func(w io.Writer) error { return write(j.log.counting(w)) }, func(archive io.Reader) (err error) {
		id, err = j.service.Uploads.Add(j.owner, archive, 0)
		return err
	})
	return id, err
}
