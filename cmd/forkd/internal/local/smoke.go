package local

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/client"
	"github.com/forkd/forkd/core/base/label"
	"github.com/forkd/forkd/core/errdefs"
)

// smoke is a trial of a daemon on this host.
type smoke struct {
	*client.Client
	ids []string
	// word is what the guest must remember, and what the server says.
	word string
}

// Smoke spawns, forks, pauses and fetches, up to the first failure, and leaves no sandbox behind.
func Smoke(ctx context.Context, c *client.Client) []Finding {
	s := &smoke{Client: c, word: rand.Text()}
	defer func() {
		for _, id := range s.ids {
			_ = c.Kill(context.WithoutCancel(ctx), id)
		}
	}()
	var r report
	for _, step := range []struct {
		name, done string
		run        func(context.Context) error
		verdict    Verdict
	}{
		{"spawn", "a sandbox ran code", s.spawn, Fail},
		{"fork", "its fork had its memory", s.fork, Fail},
		{"pause", "the fork was paused, and woke with its memory", s.pause, Fail},
		{"fetch", "it reached a server on this host", s.fetch, Warn},
	} {
		began := time.Now()
		err := step.run(ctx)
		if r.add(step.name, fmt.Sprintf("%s, in %s", step.done, time.Since(began).Round(time.Millisecond)), err, step.verdict); err != nil {
			break
		}
	}
	return r
}

func (s *smoke) last() string { return s.ids[len(s.ids)-1] }

func (s *smoke) requireWord(ctx context.Context, code string) error {
	result, err := s.Eval(ctx, s.last(), api.EvalRequest{Code: code, TimeoutSecs: new(120.0)})
	switch {
	case err != nil:
		return err
	case result.Error != nil:
		return errors.New(*result.Error)
	case result.Result == nil || *result.Result != "'"+s.word+"'":
		return errors.New("the guest gave a wrong answer")
	}
	return nil
}

func (s *smoke) spawn(ctx context.Context) error {
	children, err := s.Spawn(ctx, api.SpawnRequest{SnapshotTag: label.DefaultTag})
	if err != nil {
		return err
	}
	s.ids = append(s.ids, children[0].ID)
	return s.requireWord(ctx, fmt.Sprintf("word = %q; word", s.word))
}

func (s *smoke) fork(ctx context.Context) error {
	children, err := s.Fork(ctx, s.last(), api.ChildOptions{})
	if err != nil {
		return err
	}
	s.ids = append(s.ids, children[0].ID)
	return s.requireWord(ctx, "word")
}

func (s *smoke) pause(ctx context.Context) error {
	if _, err := s.Pause(ctx, s.last()); err != nil {
		return err
	}
	return s.requireWord(ctx, "word")
}

func (s *smoke) fetch(ctx context.Context) error {
	listener, err := listenBeyondLoopback()
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, s.word) })}
	go func() { _ = server.Serve(listener) }()
	defer server.Close()
	address := listener.Addr().String()
	if _, err := s.Update(ctx, s.last(), api.SandboxPatch{Network: &api.Network{Allow: []string{address}}}); err != nil {
		return err
	}
	if err := s.requireWord(ctx, fmt.Sprintf("import urllib.request; urllib.request.urlopen(%q, timeout=20).read().decode()", "http://"+address)); err != nil {
		return fmt.Errorf("the guest did not reach %s (%w). A firewall that closes this host's own ports does that too, and harms nothing else", address, err)
	}
	return nil
}

func listenBeyondLoopback() (net.Listener, error) {
	addresses, _ := net.InterfaceAddrs()
	for _, address := range addresses {
		if network, ok := address.(*net.IPNet); ok && network.IP.To4() != nil && network.IP.IsGlobalUnicast() {
			return net.ListenTCP("tcp", &net.TCPAddr{IP: network.IP})
		}
	}
	return nil, errdefs.Unsupported.Errorf("this host has no IPv4 address that a guest could reach")
}
