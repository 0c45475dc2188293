package plugin

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"google.golang.org/grpc"
)

// serveHelper is a detached helper's main. It returns only on failure.
func serveHelper(dir string, backend Detachable, register func(grpc.ServiceRegistrar)) error {
	calls, callsErr := inheritListener(3)
	presence, presenceErr := inheritListener(4)
	if err := errors.Join(callsErr, presenceErr); err != nil {
		return err
	}
	server := grpc.NewServer(append(slices.Clip(serverOptions), grpc.UnaryInterceptor(serveDirect(dir, register)))...)
	register(server)
	go func() { _ = server.Serve(calls) }()

	var mu sync.Mutex
	plugins := 0
	for {
		conn, err := presence.Accept()
		if err != nil {
			return err
		}
		mu.Lock()
		plugins++
		mu.Unlock()
		go func() {
			defer conn.Close()
			fmt.Fprintf(conn, helperGreeting, ProtocolVersion, os.Getpid())
			_, _ = io.Copy(io.Discard, conn)
			mu.Lock()
			defer mu.Unlock()
			plugins--
			retiring := plugins == 0 && backend.Retire()
			fmt.Fprint(conn, helperFarewell)
			if retiring {
				retire(dir)
			}
		}()
	}
}

func inheritListener(fd uintptr) (net.Listener, error) {
	file := os.NewFile(fd, "socket")
	defer file.Close()
	return net.FileListener(file)
}

func retire(dir string) {
	if info, err := os.Stat(filepath.Join(dir, helperLog)); err == nil && info.Size() == 0 {
		_ = os.Remove(filepath.Join(dir, helperLog))
	}
	for _, name := range []string{callSocket, directSocket, presenceSocket} {
		_ = os.Remove(filepath.Join(dir, name))
	}
	os.Exit(0)
}
