package agent

import (
	"bufio"
	"embed"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
	client "github.com/forkd/forkd/python"
)

//go:embed *.py
var interpreterSources embed.FS

// Messages to and from interpreter.py: a kind, a length and the data.
const (
	messageCode  = 'c'
	messageValue = 'v'
	messageEnv   = 'e'
	messageDir   = 'w'
	messageRenew = 's'
	messageReady = 'y'
	messageDone  = 'd'
	headerSize   = 5

	outcomeValue  = 'v'
	outcomeRaised = 'x'
)

var messageStreams = map[byte]wire.Stream{
	'r': wire.Stream_STREAM_RESULT,
	'o': wire.Stream_STREAM_DISPLAY,
	'x': wire.Stream_STREAM_ERROR,
	't': wire.Stream_STREAM_TRACEBACK,
}

const (
	interpreterDir  = identityDir + "/python"
	interpreterPath = interpreterDir + "/interpreter.py"
	// interpreterOOMScore spares the user's variables when many small processes fill the memory.
	interpreterOOMScore = -200
)

// renewalKind says what forkd_renewal.py does. It is also the number of the real-time signal
// that asks for that, from the end of the range, which programs are unlikely to claim.
type renewalKind int32

const (
	renewTemplate  renewalKind = 61
	renewKeepSeeds renewalKind = 62
	renewAll       renewalKind = 63
)

// python is one run of the interpreter process.
type python struct {
	*process
	streams *stdio
	account account
	// program is the python3 that it was started as.
	program string
	// env, dir and user are as the last job gave them.
	env       []string
	dir, user string
	// job receives the output. What is printed between jobs is dropped.
	job      atomic.Pointer[job]
	outcomes chan byte

	// numpyVersion is set before ready is closed.
	ready        chan struct{}
	numpyVersion string
	// exitCode and oomKilled are set before ended is closed.
	ended     chan struct{}
	exitCode  int32
	oomKilled bool

	// owed is the renewalKind that is yet to be sent, or 0.
	owed     atomic.Int32
	sending  sync.Mutex
	requests io.Writer
}

// startPython sends the start-up's output to first, to which it explains a failure.
func startPython(l *launcher, request *wire.Start, first *job) (*python, error) {
	p := &python{
		env: request.GetEnv(), dir: request.GetDir(), user: request.GetUser(),
		outcomes: make(chan byte, 1), ready: make(chan struct{}), ended: make(chan struct{}),
	}
	p.job.Store(first)
	var err error
	if p.account, err = findAccount(p.user); err != nil {
		return nil, err
	}
	// An earlier interpreter's files serve again, even if /run has filled up since.
	if _, err := os.Stat(interpreterPath); err != nil {
		if err := errors.Join(os.RemoveAll(interpreterDir), os.CopyFS(interpreterDir, interpreterSources),
			os.WriteFile(interpreterDir+"/forkd_values.py", client.Values, 0o644)); err != nil {
			return nil, errors.Join(err, os.RemoveAll(interpreterDir))
		}
	}
	p.program = p.programFor(p.env)
	if p.streams, err = newStdio(nil, p.job.Load); err != nil {
		return nil, err
	}
	defer p.streams.closeProgramEnds()
	p.account.own(p.streams.files[1:]...)
	requestsEnd, requests, requestsErr := os.Pipe()
	replies, repliesEnd, repliesErr := os.Pipe()
	p.requests = quiet(requests)
	p.streams.files = append(p.streams.files, requestsEnd, repliesEnd)
	if err = errors.Join(requestsErr, repliesErr); err == nil {
		p.process, err = l.launch(program{
			args: []string{"python3", interpreterPath}, env: p.account.environment(p.env), dir: p.dir, account: p.account,
			files: p.streams.files, oomScore: interpreterOOMScore,
		})
	}
	if err != nil {
		requests.Close()
		replies.Close()
		return nil, err
	}
	go p.receive(quiet(replies))
	go func() {
		p.exitCode = p.wait()
		p.oomKilled = p.exitCode == -int32(unix.SIGKILL) && p.group.oomKills() > 0
		requests.Close()
		replies.Close()
		close(p.ended)
		l.retire(p.group)
	}()
	return p, nil
}

// runsAs also knows a user by another spelling, such as "0" for root.
func (p *python) runsAs(user string) bool {
	if user == p.user {
		return true
	}
	ids := func(a account) (ids [2]uint32) {
		if a.credential != nil {
			ids = [2]uint32{a.credential.Uid, a.credential.Gid}
		}
		return ids
	}
	other, err := findAccount(user)
	if err != nil || ids(other) != ids(p.account) {
		return false
	}
	p.user = user
	return true
}

// programFor returns the python3 that a command with this environment would run, or nothing.
func (p *python) programFor(env []string) string {
	found, err := findProgram("python3", p.account.environment(env), p.account.workingDir(p.dir))
	if err != nil {
		return ""
	}
	dir, _ := filepath.EvalSymlinks(filepath.Dir(found)) // but not the program's own link, which is what makes a venv
	return dir + "/python3"
}

// isOtherProgram looks only when the environment changes, or at the empty code with which a build prepares the interpreter.
func (p *python) isOtherProgram(request *wire.Start) bool {
	before, _ := lookupEnv(p.env, "PATH")
	if now, _ := lookupEnv(request.GetEnv(), "PATH"); now == before && request.GetCode() != "" {
		return false
	}
	program := p.programFor(request.GetEnv())
	return program != "" && program != p.program
}

// follow sends what differs from the last job, so that what the user's code set lasts.
func (p *python) follow(request *wire.Start) {
	if env := request.GetEnv(); !slices.Equal(env, p.env) {
		p.send(messageEnv, strings.Join(p.account.environment(env), "\x00"))
		p.env = env
	}
	if dir := request.GetDir(); dir != p.dir {
		p.send(messageDir, p.account.workingDir(dir))
		p.dir = dir
	}
}

func (p *python) isReady() bool { return isClosed(p.ready) && !isClosed(p.ended) }

func (p *python) causeOfDeath() string {
	switch {
	case p.oomKilled:
		return "the interpreter ran out of memory and was killed"
	case p.exitCode < 0:
		return fmt.Sprintf("the interpreter was ended by %s", unix.SignalName(unix.Signal(-p.exitCode)))
	}
	return fmt.Sprintf("the interpreter exited with status %d", p.exitCode)
}

// renew reaches an idle interpreter by a message and a busy one by a signal.
func (p *python) renew(kind renewalKind) {
	p.owed.Store(int32(kind))
	if p.job.Load() != nil && p.isReady() {
		_ = unix.Tgkill(p.pid, p.pid, unix.Signal(kind))
	}
	go p.write(nil)
}

func (p *python) send(kind byte, data string) { p.write(appendMessage(nil, kind, data)) }

// write puts an owed renewal before any later message. If it fails, the process has ended.
func (p *python) write(messages []byte) {
	p.sending.Lock()
	defer p.sending.Unlock()
	if kind := p.owed.Swap(0); kind != 0 {
		messages = append(appendMessage(nil, messageRenew, string(kind)), messages...)
	}
	if len(messages) > 0 {
		_, _ = p.requests.Write(messages)
	}
}

func appendMessage(out []byte, kind byte, data string) []byte {
	return append(binary.LittleEndian.AppendUint32(append(out, kind), uint32(len(data))), data...)
}

// receive reads until the process ends. User code can write to the pipe, so an
// interpreter that sends nonsense is killed.
func (p *python) receive(replies io.Reader) {
	reader := bufio.NewReaderSize(replies, headerSize+pipeReadSize)
	for {
		header, err := reader.Peek(headerSize)
		if err != nil {
			return
		}
		kind, size := header[0], int(binary.LittleEndian.Uint32(header[1:]))
		message, err := reader.Peek(headerSize + size)
		if err != nil || !p.accept(kind, message[headerSize:]) {
			if !isClosed(p.ended) {
				_ = unix.Kill(p.pid, unix.SIGKILL)
			}
			return
		}
		_, _ = reader.Discard(len(message))
	}
}

func (p *python) accept(kind byte, data []byte) bool {
	switch {
	case kind == messageDone && len(data) == 1:
		select {
		case p.outcomes <- data[0]:
			return true
		default:
			return false
		}
	case kind == messageReady && !isClosed(p.ready):
		p.numpyVersion = printable(string(data))
		close(p.ready)
		return true
	}
	stream, known := messageStreams[kind]
	if stream == wire.Stream_STREAM_DISPLAY {
		p.streams.flush() // what was printed before it comes first
	}
	if j := p.job.Load(); j != nil && known {
		j.write(stream, data)
	}
	return known
}
