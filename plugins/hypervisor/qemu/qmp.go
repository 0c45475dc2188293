package qemu

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/plugins/hypervisor/internal/vmm"
)

// monitor is a connection to QEMU's machine protocol.
type monitor struct {
	conn    net.Conn
	decoder *json.Decoder
	// resumed is set once the guest has been seen to start running.
	resumed bool
	// paused is the guest's memory while it is stopped by this connection, which then stays open.
	paused *mapping
}

type qmpMessage struct {
	Return json.RawMessage `json:"return"`
	Event  string          `json:"event"`
	Error  *struct {
		Desc string `json:"desc"`
	} `json:"error"`
}

func (m *monitor) Close() error { return m.conn.Close() }

func withMonitor(ctx context.Context, v *vmm.VMM, use func(*monitor) error) (err error) {
	m, open := v.Control.(*monitor)
	if !open {
		conn, err := fsutil.DialUnix(ctx, v.Socket(vmm.ControlSocket))
		if err != nil {
			return fmt.Errorf("connecting to QEMU: %w", err)
		}
		m = &monitor{conn: conn, decoder: json.NewDecoder(io.LimitReader(conn, vmm.MaxReply))}
		v.Control = m
	}
	stop := context.AfterFunc(ctx, func() { m.Close() })
	defer func() {
		if !stop() || err != nil || m.paused == nil {
			v.HangUp()
		}
	}()
	if !open {
		// The greeting comes first: QEMU drops what it has read when it notices a new connection.
		if _, err := m.next(); err != nil {
			return err
		}
		if err := m.execute("qmp_capabilities", nil, nil); err != nil {
			return err
		}
	}
	return use(m)
}

func (m *monitor) next() (message qmpMessage, err error) {
	if err := m.decoder.Decode(&message); err != nil {
		return message, fmt.Errorf("QEMU did not answer: %w", err)
	}
	m.resumed = m.resumed || message.Event == "RESUME"
	return message, nil
}

func (m *monitor) execute(command string, arguments map[string]any, result any) error {
	request := struct {
		Execute   string         `json:"execute"`
		Arguments map[string]any `json:"arguments,omitempty"`
	}{command, arguments}
	if err := json.NewEncoder(m.conn).Encode(request); err != nil {
		return fmt.Errorf("sending %s to QEMU: %w", command, err)
	}
	for {
		message, err := m.next()
		switch {
		case err != nil:
			return err
		case message.Error != nil && strings.Contains(message.Error.Desc, "No space left"):
			return errdefs.DiskFull.Errorf("QEMU refused %s: %s", command, message.Error.Desc)
		case message.Error != nil:
			return fmt.Errorf("QEMU refused %s: %s", command, message.Error.Desc)
		case message.Return == nil:
			continue
		case result == nil:
			return nil
		}
		return json.Unmarshal(message.Return, result)
	}
}

func (m *monitor) running() (bool, error) {
	var status struct {
		Running bool `json:"running"`
	}
	err := m.execute("query-status", nil, &status)
	return status.Running, err
}

// awaitRunning returns when a boot or load has started the guest. A failed one ends QEMU.
func (m *monitor) awaitRunning() error {
	running, err := m.running()
	for err == nil && !running && !m.resumed {
		_, err = m.next()
	}
	return err
}
