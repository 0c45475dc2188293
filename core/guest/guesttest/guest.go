// Package guesttest is a stand-in for a guest and its agent, which speaks the real wire protocol.
//
// All that a guest knows is plain data, running jobs included, so it can be saved and loaded at any moment.
// As on Linux, its files are in memory and reach the disk only with a sync. It has a small shell (shell.go,
// commands.go), a smaller Python (python.go) and servers to connect to (tunnel.go). It checks no permissions,
// follows no links, serves no volumes, and never holds a writer back for a slow reader.
package guesttest

import (
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// World is what the guests of one host share. Set its fields before they are used.
type World struct {
	// Commands are added to the shell's own, and win over them.
	Commands map[string]Command
	// Outside answers the plain HTTP requests that a guest sends out. Without it they are refused.
	Outside http.Handler

	lastStamp atomic.Int64
}

// stamp is the time, but never the same twice: a diff goes by it, and a bubble's clock stands still.
func (w *World) stamp() int64 {
	for {
		last := w.lastStamp.Load()
		if next := max(last+1, time.Now().UnixNano()); w.lastStamp.CompareAndSwap(last, next) {
			return next
		}
	}
}

// Disk holds one record, which is empty at first.
type Disk interface {
	Read() ([]byte, error)
	Write(record []byte) error
}

// Memory is a saved guest. Its two parts change independently.
type Memory struct{ Files, Kernel []byte }

// Identity is what the host has told a guest about itself.
type Identity struct {
	Hostname, MachineID string
	Entropy             []byte
	Online              bool
}

// kernel is all of a guest's memory but its files.
type kernel struct {
	Identity
	Agent uint64
	// Uptime stands still while the guest is stopped.
	Uptime time.Duration
	// DiskSum is of the disk as the guest left it.
	DiskSum   uint32
	Frozen    bool
	Jobs      []*job
	Released  []uint64
	LastPid   int32
	Variables map[string]string
	Desk      desk
}

// Guest is one machine. It is safe for concurrent use.
type Guest struct {
	world *World
	disk  Disk

	mu      sync.Mutex
	changed sync.Cond
	kernel  kernel
	files   fileSystem
	// ticked is when Uptime was last brought up to date.
	ticked              time.Time
	paused, hung, ended bool
	alarm               *time.Timer
	conns               map[net.Conn]bool
}

func (w *World) newGuest(disk Disk) *Guest {
	g := &Guest{world: w, disk: disk, ticked: time.Now(), conns: map[net.Conn]bool{}}
	g.changed.L = &g.mu
	return g
}

// Boot starts a guest with the files of a disk, or with those of the image if the disk is empty.
func (w *World) Boot(disk Disk) (*Guest, error) {
	g := w.newGuest(disk)
	record, err := disk.Read()
	if err != nil {
		return nil, err
	}
	g.kernel = kernel{Agent: rand.Uint64(), DiskSum: crc32.ChecksumIEEE(record), LastPid: interpreterPid, Variables: map[string]string{}}
	if len(record) == 0 {
		g.files = imageFiles()
		return g, nil
	}
	return g, json.Unmarshal(record, &g.files)
}

// Load runs a saved guest. It fails unless the disk is from the same instant as the memory.
func (w *World) Load(memory Memory, disk Disk) (*Guest, error) {
	g := w.newGuest(disk)
	record, err := disk.Read()
	if err := errors.Join(err, json.Unmarshal(memory.Files, &g.files), json.Unmarshal(memory.Kernel, &g.kernel)); err != nil {
		return nil, fmt.Errorf("loading a guest: %w", err)
	} else if crc32.ChecksumIEEE(record) != g.kernel.DiskSum {
		return nil, errors.New("loading a guest: its disk is not the one that its memory knows")
	}
	g.change(func() {})
	return g, nil
}

// Save is for a paused guest.
func (g *Guest) Save() (Memory, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	files, filesErr := json.Marshal(g.files)
	rest, restErr := json.Marshal(&g.kernel)
	return Memory{files, rest}, errors.Join(filesErr, restErr)
}

// SetPaused stops or runs the guest, as its VMM does.
func (g *Guest) SetPaused(paused bool) { g.change(func() { g.paused = paused }) }

// SetHung makes the agent silent, or lets it answer again. Its jobs run on. A guest that is loaded is not hung.
func (g *Guest) SetHung(hung bool) { g.change(func() { g.hung = hung }) }

// RestartAgent ends all jobs, as the death of the agent does.
func (g *Guest) RestartAgent() {
	g.change(func() { g.kernel.Agent, g.kernel.Jobs, g.kernel.Variables = rand.Uint64(), nil, map[string]string{} })
	g.BreakChannel()
}

// BreakChannel closes the host's connections.
func (g *Guest) BreakChannel() {
	g.mu.Lock()
	defer g.mu.Unlock()
	for conn := range g.conns {
		conn.Close()
	}
}

// End is a power cut.
func (g *Guest) End() {
	g.change(func() { g.ended = true })
	g.BreakChannel()
}

// Identity returns what the last Renew gave.
func (g *Guest) Identity() Identity {
	g.mu.Lock()
	defer g.mu.Unlock()
	return g.kernel.Identity
}

// Jobs counts those that have not ended.
func (g *Guest) Jobs() (running int) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, j := range g.kernel.Jobs {
		if j.Exit == nil {
			running++
		}
	}
	return running
}

func (g *Guest) change(edit func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.tick()
	edit()
	g.advance()
}

func (g *Guest) tick() {
	now := time.Now()
	if !g.paused {
		g.kernel.Uptime += now.Sub(g.ticked)
	}
	g.ticked = now
}

// advance runs every job as far as it can go, and sets the alarm for the next one that waits for a time. It needs mu.
func (g *Guest) advance() {
	defer g.changed.Broadcast()
	if g.alarm != nil {
		g.alarm.Stop()
	}
	if g.paused || g.ended {
		return
	}
	g.tick()
	for g.stepJobs() { //nolint:revive // the condition does the work
	}
	if next, found := g.nextAlarm(); found {
		g.alarm = time.AfterFunc(next-g.kernel.Uptime, func() { g.change(func() {}) })
	}
}

func (g *Guest) sync() error {
	record, err := json.Marshal(g.files)
	if err != nil || crc32.ChecksumIEEE(record) == g.kernel.DiskSum {
		return err
	}
	g.kernel.DiskSum = crc32.ChecksumIEEE(record)
	return g.disk.Write(record)
}

// Serve answers the host on a connection until that ends.
func (g *Guest) Serve(conn net.Conn) {
	s := &session{Guest: g}
	g.change(func() { g.conns[conn], s.closed = true, g.ended })
	defer g.change(func() { delete(g.conns, conn); s.closed = true })
	defer conn.Close()
	reader := wire.NewReader(conn, wire.MaxRequest)
	hello, err := reader.Hello()
	if err != nil {
		return
	}
	go s.answer(conn, func() []byte {
		return wire.Hello{Version: wire.Version, Session: hello.Session, Agent: g.kernel.Agent}.Bytes()
	})
	for {
		request := new(wire.Request)
		if reader.Message(hello.Session, request) != nil {
			return
		}
		go s.answer(conn, func() []byte {
			frame, err := wire.Frame(hello.Session, s.handle(request))
			if err != nil {
				panic(err)
			}
			return frame
		})
	}
}
