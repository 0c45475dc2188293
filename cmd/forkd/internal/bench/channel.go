package bench

import (
	"bytes"
	"context"
	_ "embed" // for the script
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/cmd/forkd/internal/local"
	"github.com/forkd/forkd/core/guest"
)

//go:embed bare_channel.py
var bareChannelScript string

const (
	// These two are as in bare_channel.py.
	barePort, bareBlock = 53, 256 << 10
	streamedMiB         = 32
	// warmUp is how many calls go uncounted before each run of timedCalls.
	warmUp, timedCalls = 20, 100
	bareTimeout        = 10 * time.Minute
)

// withBareChannel gives use the channel of a guest whose agent has made way for bare_channel.py.
func (r *rig) withBareChannel(ctx context.Context, use func(net.Conn) error) error {
	return r.withFloor(ctx, parent, 1, func(f *floor) error {
		if err := f.eval(ctx, 0, bareChannelScript); err != nil {
			return err
		}
		f.clients[0].Close(errors.New("the agent has made way"))
		ctx, cancel := context.WithTimeout(ctx, bareTimeout)
		defer cancel()
		var conn net.Conn
		err := local.Poll(ctx, func() (echoes bool, _ error) {
			var refused error
			if conn, refused = guest.SocketDialer(f.vms[0].Channel, f.vms[0].Vsock, barePort)(ctx); refused != nil {
				return false, nil //nolint:nilerr // it does not listen yet
			}
			_ = conn.SetDeadline(time.Now().Add(time.Second))
			if echoes = echo(conn) == nil; !echoes {
				conn.Close()
			}
			return echoes, nil
		})
		if err != nil {
			return err
		}
		defer conn.Close()
		defer context.AfterFunc(ctx, func() { conn.Close() })()
		return errors.Join(conn.SetDeadline(time.Time{}), use(conn))
	})
}

func echo(conn net.Conn) error {
	letter := []byte("e")
	if _, err := conn.Write(letter); err != nil {
		return err
	}
	_, err := io.ReadFull(conn, letter)
	return err
}

// rate is a trial that moves streamedMiB.
func rate(series *Series, move func() (int64, error)) func() error {
	return func() error {
		settle()
		began := time.Now()
		moved, err := move()
		if series.add(streamedMiB / time.Since(began).Seconds()); err == nil && moved != streamedMiB<<20 {
			err = fmt.Errorf("%s moved %d bytes, and not %d MiB", series.Name, moved, streamedMiB)
		}
		return err
	}
}

func (r *rig) measureStreams(ctx context.Context) error {
	child, err := r.warmChildren(ctx, 1)
	if err != nil {
		return err
	}
	const size, blocks, path, unit = streamedMiB << 20, streamedMiB << 20 / bareBlock, "/dev/shm/streamed", "MiB/s"
	p, files, content := &r.report, r.Files(child[0].ID, ""), make([]byte, size)
	bareOut, output, read := p.series("bare channel, from the guest", unit), p.series("streamed output", unit), p.series("file read", unit)
	bareIn, written := p.series("bare channel, to the guest", unit), p.series("file written", unit)
	write := func() (int64, error) { return size, files.Write(ctx, path, 0, bytes.NewReader(content)) }
	if _, err := write(); err != nil {
		return err
	}
	err = r.withBareChannel(ctx, func(conn net.Conn) error {
		return alternate(ctx, max(r.fewSamples(), r.Samples/3),
			rate(bareOut, func() (int64, error) {
				if _, err := conn.Write(bytes.Repeat([]byte("s"), blocks)); err != nil {
					return 0, err
				}
				n, err := io.ReadFull(conn, content)
				return int64(n), err
			}),
			rate(bareIn, func() (int64, error) {
				if _, err := conn.Write(bytes.Repeat(append([]byte("r"), content[:bareBlock]...), blocks)); err != nil {
					return 0, err
				}
				return size, echo(conn)
			}),
			rate(output, func() (int64, error) { return r.streamOutput(ctx, child[0].ID) }),
			rate(written, write),
			rate(read, func() (int64, error) {
				file, err := files.Open(ctx, path)
				if err != nil {
					return 0, err
				}
				defer file.Close()
				return io.Copy(io.Discard, file)
			}))
	})
	if err == nil {
		p.atLeast("streamed output / bare channel", output.Median/bareOut.Median, 0.6)
		p.atLeast("file read / bare channel", read.Median/bareOut.Median, 0.6)
		p.atLeast("file written / bare channel", written.Median/bareIn.Median, 0.6)
	}
	return err
}

// streamOutput has the interpreter write as bare_channel.py does, so that neither has a program to start.
func (r *rig) streamOutput(ctx context.Context, id string) (received int64, err error) {
	code := fmt.Sprintf("import os\nblock = bytes(%d)\nfor _ in range(%d): os.write(1, block)", bareBlock, streamedMiB<<20/bareBlock)
	process, err := r.StartProcess(ctx, id, api.ProcessRequest{Code: &code})
	if err == nil {
		_, err = process.Follow(ctx, 0, func(output client.Output) error {
			received += int64(len(output.Data))
			return nil
		})
	}
	return received, err
}
