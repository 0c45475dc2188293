package agent

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	dockerSocket  = "/run/docker.sock"
	dockerTimeout = time.Minute
	composeLabel  = "com.docker.compose."
)

// services finds the containers of Compose services. It remembers them, so that a fork need not ask Docker again.
type services struct {
	mu    sync.Mutex
	known map[string]*container
}

// find returns nil for the empty name, which stands for the guest itself.
func (s *services) find(name string) (*container, error) {
	if name == "" {
		return nil, nil
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if found := s.known[name]; found != nil && !hasExited(int(found.init.Fd()), 0) {
		return found, nil
	}
	id, err := containerOf(name)
	if err != nil {
		return nil, err
	}
	var described struct {
		State  struct{ Pid int }
		Config struct {
			Env                        []string
			User, WorkingDir, Hostname string
		}
	}
	if err := askDocker("/containers/"+id+"/json", &described); err != nil {
		return nil, err
	}
	found, err := openContainer(described.State.Pid)
	if err != nil {
		return nil, fmt.Errorf("the guest has no running service %q: %w", name, err)
	}
	config := described.Config
	found.env, found.user, found.dir = withDefaults(config.Env, "HOSTNAME="+config.Hostname), config.User, cmp.Or(config.WorkingDir, "/")
	if s.known == nil {
		s.known = map[string]*container{}
	}
	s.known[name] = found
	return found, nil
}

// containerOf returns the id of a service's first replica that runs.
func containerOf(service string) (id string, err error) {
	var running []struct {
		ID     string
		Labels map[string]string
	}
	if err := askDocker("/containers/json", &running); err != nil {
		return "", fmt.Errorf("the guest has no service %q, since Docker does not answer in it: %w", service, err)
	}
	var names []string
	var replica string
	for _, each := range running {
		name, number := each.Labels[composeLabel+"service"], fmt.Sprintf("%9s", each.Labels[composeLabel+"container-number"])
		if name == "" || each.Labels[composeLabel+"oneoff"] == "True" {
			continue
		}
		if names = append(names, name); name == service && (id == "" || number < replica) {
			id, replica = each.ID, number
		}
	}
	if slices.Sort(names); id == "" {
		return "", fmt.Errorf("the guest has no running service %q. It runs: %s", service, cmp.Or(strings.Join(slices.Compact(names), ", "), "none"))
	}
	return id, nil
}

// askDocker speaks HTTP/1.0, whose reply ends with the connection. net/http would add a third to the agent's size.
func askDocker(path string, into any) error {
	conn, err := net.DialTimeout("unix", dockerSocket, dockerTimeout)
	if err != nil {
		return err
	}
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "GET %s HTTP/1.0\r\nHost: docker\r\n\r\n", path)
	if err := errors.Join(err, conn.SetDeadline(time.Now().Add(dockerTimeout))); err != nil {
		return err
	}
	reply, err := io.ReadAll(io.LimitReader(conn, 16<<20))
	if err != nil {
		return err
	}
	header, body, _ := bytes.Cut(reply, []byte("\r\n\r\n"))
	if !bytes.HasPrefix(header, []byte("HTTP/1.0 200")) {
		return fmt.Errorf("docker answers %.200q", body)
	}
	return json.Unmarshal(body, into)
}
