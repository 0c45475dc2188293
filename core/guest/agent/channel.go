package agent

import (
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/guest/wire"
)

// listen serves the channel that the kernel's command line names.
func listen(s *server) error {
	arguments, err := os.ReadFile("/proc/cmdline")
	if err != nil {
		return err
	}
	if slices.Contains(strings.Fields(string(arguments)), wire.SerialArgument) {
		return listenSerial(s)
	}
	return listenVsock(s)
}

func listenVsock(s *server) error {
	listener, err := unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err == nil {
		err = errors.Join(unix.Bind(listener, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: wire.VsockPort}), unix.Listen(listener, 16))
	}
	if err != nil {
		return fmt.Errorf("listening on vsock: %w", err)
	}
	raw, err := os.NewFile(uintptr(listener), "vsock").SyscallConn()
	if err != nil {
		return err
	}
	return raw.Read(func(uintptr) bool {
		for {
			fd, _, err := unix.Accept4(listener, unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			if errors.Is(err, unix.EINTR) || errors.Is(err, unix.ECONNABORTED) {
				continue
			} else if err != nil {
				return false
			}
			go func() {
				conn := os.NewFile(uintptr(fd), "vsock")
				defer conn.Close()
				_ = serve(s, quiet(conn)) // it ends when the host hangs up
			}()
		}
	})
}

func listenSerial(s *server) error {
	path, err := awaitDevice("the serial channel", func() string {
		if ports, _ := filepath.Glob("/dev/vport*p1"); len(ports) > 0 {
			return ports[0]
		}
		return ""
	})
	if err != nil {
		return err
	}
	file, err := os.OpenFile(path, os.O_RDWR|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	// The port outlives the agent, so a host that spoke to an earlier one must be told.
	if _, err := file.Write(wire.Hello{Version: wire.Version, Agent: s.incarnation}.Bytes()); err != nil {
		return err
	}
	port := quiet(file)
	port.endless = true
	return serve(s, port)
}

// channel writes replies, and drops those of a session that has been replaced.
type channel struct {
	mu      sync.Mutex
	stream  io.Writer
	session uint64
	// frame is used again, which spares a stream half its garbage.
	frame []byte
}

// serve answers one session after another until the stream fails.
func serve(s *server, stream io.ReadWriter) error {
	reader := wire.NewReader(stream, wire.MaxRequest)
	out := &channel{stream: stream}
	for {
		hello, err := reader.Hello()
		if err != nil {
			return err
		}
		out.begin(wire.Hello{Version: wire.Version, Session: hello.Session, Agent: s.incarnation})
		for err == nil {
			var request *wire.Request
			var done func()
			if request, done, err = reader.Request(hello.Session); err == nil {
				go func() {
					reply := s.handle(request)
					done()
					out.reply(hello.Session, reply)
				}()
			}
		}
		if !errors.Is(err, wire.ErrDesync) {
			return err
		}
	}
}

// A failed write needs no handling: the host sends its request again on the next session.
func (c *channel) begin(answer wire.Hello) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.session = answer.Session
	_, _ = c.stream.Write(answer.Bytes())
}

func (c *channel) reply(session uint64, reply *wire.Reply) {
	// Paths in messages may be any bytes, and protobuf refuses those in text.
	reply.Error = printable(reply.GetError())
	c.mu.Lock()
	defer c.mu.Unlock()
	defer blocks.count(reply.GetOutput(), -1)
	if c.session != session {
		return
	}
	var err error
	if c.frame, err = wire.WriteReply(c.stream, c.frame, session, reply); errors.Is(err, proto.Error) {
		log.Printf("encoding a reply: %v", err)
	}
}

// printable makes a message fit a reply: short, and valid UTF-8.
func printable(message string) string {
	return strings.ToValidUTF8(message[:min(len(message), 4096)], "?")
}
