package ws

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/gorilla/websocket"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/internal/codec"
	"github.com/forkd/forkd/bridge/internal/wsconn"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/sandbox/commands"
	"github.com/forkd/forkd/core/tenant"
)

// openingTime is how long a client has for its first message.
const openingTime = time.Minute

// stream is one client's connection to one process.
type stream struct {
	commands *commands.Service
	screens  *Screens
	conn     *wsconn.Conn
	maxBytes int64

	// The rest is set before attached is closed.
	attached chan struct{}
	ref      commands.ProcessRef
	reader   *guest.Reader
	input    *inputQueue
	// viewer is nil unless the client has asked for a screen.
	viewer *viewer
	// acks says that the client acknowledges output itself. next is the offset that it expects.
	acks bool
	next uint64
}

// Stream starts a process of a sandbox or attaches to one, as the client asks.
func (b Bridge) Stream(w http.ResponseWriter, r *http.Request, id string) {
	conn := b.upgrade(w, r)
	if conn == nil {
		return
	}
	conn.SetReadLimit(0) // receive bounds a message itself, so that it can name the limit
	s := &stream{
		commands: b.Engine.Commands, screens: b.Screens, conn: conn, maxBytes: b.Engine.Config.Limits.MessageBytes,
		attached: make(chan struct{}), ref: commands.ProcessRef{Sandbox: id},
	}
	b.converse(conn, s.listen, s.talk)
	if s.viewer != nil {
		s.viewer.close()
	}
}

func (s *stream) listen(ctx context.Context) error {
	late := time.AfterFunc(openingTime, func() { s.conn.Close() })
	request, _, err := s.receive()
	if late.Stop(); err == nil {
		err = s.attach(ctx, request)
	}
	for err == nil {
		var data []byte
		if request, data, err = s.receive(); err == nil {
			err = s.obey(ctx, request, data)
		}
	}
	return err
}

// receive returns input as a request with no type.
func (s *stream) receive() (request api.StreamRequest, input []byte, err error) {
	kind, reader, err := s.conn.NextReader()
	var message []byte
	if err == nil {
		message, err = io.ReadAll(io.LimitReader(reader, s.maxBytes+1))
	}
	switch {
	case err != nil:
		return request, nil, errClientGone
	case int64(len(message)) > s.maxBytes:
		return request, nil, errdefs.TooLarge.Errorf("a message is over the limit of %d bytes (limits.message_bytes)", s.maxBytes)
	}
	return decodeMessage(kind == websocket.BinaryMessage, message)
}

func (s *stream) attach(ctx context.Context, request api.StreamRequest) (err error) {
	var process commands.Process
	switch request.Type {
	case api.MessageStart:
		var spec commands.ProcessSpec
		if spec, err = codec.ProcessSpec(request.ProcessRequest); err == nil {
			process, err = s.commands.StartProcess(ctx, s.ref.Sandbox, spec)
		}
	case api.MessageAttach:
		s.ref.Process, s.ref.Epoch = request.Process, request.Epoch
		process, err = s.commands.Control(ctx, s.ref, &wire.Control{})
	default:
		err = errdefs.Invalid.Errorf("the first message must have the type %s or %s", api.MessageStart, api.MessageAttach)
	}
	if err != nil {
		return err
	}
	if request.Offset > process.GetOutputOffset() {
		return errdefs.Invalid.Errorf("offset is %d, and the process has written %d bytes", request.Offset, process.GetOutputOffset())
	}
	s.ref.Process, s.ref.Epoch = process.ID(), &process.Epoch
	s.acks, s.next = request.Ack, request.Offset
	s.reader, s.input = guest.NewReader(request.Offset, s.sendOutput), newInputQueue(request.InputOffset)
	if request.Screen != nil {
		if err := s.openScreen(ctx, *request.Screen, process); err != nil {
			return err
		}
	}
	defer close(s.attached)
	return s.conn.SendJSON(api.StreamReply{Type: api.MessageAttached, Process: new(codec.Process(process))})
}

// openScreen gives the process's terminal the screen's size, and has its output drawn there.
func (s *stream) openScreen(ctx context.Context, size api.Window, process commands.Process) (err error) {
	if s.viewer, err = s.screens.open(tenant.Caller(ctx), size, process.GetOutputOffset(), s.input.offer); err != nil {
		return err
	}
	s.reader = guest.NewReader(s.next, func(offset uint64, chunk *wire.Chunk) error {
		defer s.reader.Acknowledge(offset + uint64(len(chunk.GetData())))
		return s.viewer.draw(ctx, offset, chunk.GetData())
	})
	if process.GetExit() != nil {
		return nil
	}
	return codec.Resize(ctx, s.commands, s.ref, size)
}

func (s *stream) obey(ctx context.Context, request api.StreamRequest, input []byte) error {
	switch request.Type {
	case "":
		return s.input.put(ctx, input, false)
	case api.MessageCloseStdin:
		return s.input.put(ctx, nil, true)
	case api.MessageAck:
		if s.viewer != nil {
			notify(s.viewer.acked)
		} else if s.acks {
			s.reader.Acknowledge(request.Offset)
			s.reader.Prompt()
		}
		return nil
	case api.MessageSignal:
		return s.commands.Signal(ctx, s.ref, fmt.Sprint(request.Signal))
	case api.MessageKill:
		_, err := s.commands.Control(ctx, s.ref, codec.Kill())
		return err
	case api.MessageResize:
		return codec.Resize(ctx, s.commands, s.ref, api.Window{Cols: request.Cols, Rows: request.Rows})
	}
	return errdefs.Invalid.Errorf("a message has the unexpected type %.40q", request.Type)
}

func (s *stream) talk(ctx context.Context) error {
	select {
	case <-s.attached:
	case <-ctx.Done():
		return context.Cause(ctx)
	}
	ctx, cancel := context.WithCancelCause(ctx)
	var helpers sync.WaitGroup
	helpers.Go(func() { cancel(s.feed(ctx)) })
	if s.viewer != nil {
		helpers.Go(func() { cancel(s.viewer.sendFrames(ctx, s.conn)) })
	}
	exit, err := s.commands.Follow(ctx, s.ref, s.reader)
	cancel(err)
	if helpers.Wait(); err != nil {
		return context.Cause(ctx)
	}
	if s.viewer != nil {
		if err := s.viewer.sendFrame(s.conn); err != nil {
			return err
		}
	}
	return s.conn.SendJSON(api.StreamReply{Type: api.MessageExit, ProcessExit: codec.Exit(exit)})
}

func (s *stream) feed(ctx context.Context) error {
	for {
		input, err := s.input.take(ctx)
		if err != nil {
			return err
		}
		taken, err := s.commands.Feed(ctx, s.ref, input)
		if err != nil {
			return err
		}
		s.input.done(input)
		result := &api.InputResult{Offset: taken.GetOffset(), Closed: taken.GetClosed()}
		if err := s.conn.SendJSON(api.StreamReply{Type: api.MessageInput, InputResult: result}); err != nil {
			return err
		}
	}
}

func (s *stream) sendOutput(offset uint64, chunk *wire.Chunk) (err error) {
	if offset > s.next {
		err = s.conn.SendJSON(api.StreamReply{Type: api.MessageGap, Gap: &api.Gap{From: s.next, To: offset}})
	}
	if err == nil && len(chunk.GetData()) > 0 {
		err = s.conn.SendBinary(binary.BigEndian.AppendUint64([]byte{byte(chunk.GetStream())}, offset), chunk.GetData())
	}
	if s.next = offset + uint64(len(chunk.GetData())); !s.acks {
		s.reader.Acknowledge(s.next)
	}
	return err
}

// decodeMessage returns input as a request with no type.
func decodeMessage(binary bool, message []byte) (request api.StreamRequest, input []byte, err error) {
	switch {
	case binary && (len(message) == 0 || message[0] != api.StreamStdin):
		return request, nil, errdefs.Invalid.Errorf("a binary message must begin with the byte %d, for standard input", api.StreamStdin)
	case binary:
		return request, message[1:], nil
	case !utf8.Valid(message): // the decoder would replace such bytes in silence
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: it is not UTF-8")
	}
	decoder := json.NewDecoder(bytes.NewReader(message))
	decoder.DisallowUnknownFields()
	switch err := decoder.Decode(&request); {
	case err != nil:
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: %.200s", err)
	case len(bytes.Trim(message[decoder.InputOffset():], " \t\r\n")) > 0:
		return request, nil, errdefs.Invalid.Errorf("a message is malformed: something follows its JSON object")
	case request.Type == "":
		return request, nil, errdefs.Invalid.Errorf("a message has no type")
	}
	return request, nil, nil
}
