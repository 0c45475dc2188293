package guesttest

import (
	"bytes"
	"fmt"
	"slices"
	"syscall"
	"time"

	"google.golang.org/protobuf/encoding/protojson"

	"github.com/forkd/forkd/core/guest/wire"
)

const killed = -int32(syscall.SIGKILL)

// job has no goroutine. Its step is called whenever the guest changes, and goes on from where the last one stopped.
type job struct {
	// ID is 0 once the host has no claim on the job.
	ID               uint64
	Start            savedStart
	Pid              int32
	StartedUnixNanos int64
	Began            time.Duration
	Program          program

	Input       []byte
	Taken       uint64
	InputClosed bool
	Appended    []uint64

	// The chunks cover the offsets from First to End.
	Chunks     []*wire.Chunk
	First, End uint64
	Exit       *wire.Exit
}

// savedStart is there because encoding/json cannot read a oneof.
type savedStart struct{ *wire.Start }

func (s savedStart) MarshalJSON() ([]byte, error) { return protojson.Marshal(s.Start) }

func (s *savedStart) UnmarshalJSON(text []byte) error {
	s.Start = new(wire.Start)
	return protojson.Unmarshal(text, s.Start)
}

func (j *job) isKept() bool { return j.Start.GetKeep() != wire.Keep_KEEP_NONE }

func (j *job) isCode() bool {
	_, is := j.Start.GetWork().(*wire.Start_Code)
	return is
}

func (j *job) isProgram() bool { return j.isCode() || j.Start.GetCommand() != nil }

// deadline is the uptime at which the job times out, or 0.
func (j *job) deadline() time.Duration {
	if j.Start.GetTimeoutMillis() == 0 {
		return 0
	}
	return j.Began + time.Duration(j.Start.GetTimeoutMillis())*time.Millisecond
}

func (g *Guest) job(id uint64) *job {
	if at := slices.IndexFunc(g.kernel.Jobs, func(j *job) bool { return j.ID == id }); at >= 0 && id != 0 {
		return g.kernel.Jobs[at]
	}
	return nil
}

func (g *Guest) start(request *wire.Start) *job {
	j := &job{ID: request.GetJob(), Start: savedStart{request}, StartedUnixNanos: time.Now().UnixNano(), Began: g.kernel.Uptime}
	g.kernel.Jobs = append(g.kernel.Jobs, j)
	if command := request.GetCommand(); command != nil {
		j.InputClosed = !command.GetStdin() && command.GetTerminal() == nil
		g.launch(j, command)
	} else if j.isCode() {
		j.InputClosed, j.Program.Rest = true, request.GetCode()
	}
	return j
}

// stepJobs reports whether any job got further, which may have unblocked another.
func (g *Guest) stepJobs() (moved bool) {
	for _, j := range g.kernel.Jobs {
		if j.Exit != nil || (g.kernel.Frozen && j.isProgram()) {
			continue
		}
		rest := len(j.Program.Rest)
		switch {
		case j.deadline() != 0 && g.kernel.Uptime >= j.deadline():
			g.finish(j, &wire.Exit{Code: killed, TimedOut: true})
		case j.isCode():
			g.stepCode(j)
		case j.isProgram():
			g.stepShell(j)
		case j.Start.GetFile() != nil:
			g.stepFile(j)
		default:
			g.stepTunnel(j)
		}
		moved = moved || j.Exit != nil || len(j.Program.Rest) != rest
	}
	g.kernel.Jobs = slices.DeleteFunc(g.kernel.Jobs, func(j *job) bool { return j.ID == 0 && j.Exit != nil })
	return moved
}

func (g *Guest) nextAlarm() (next time.Duration, found bool) {
	for _, j := range g.kernel.Jobs {
		for _, at := range []time.Duration{j.deadline(), j.Program.WakeAt} {
			if j.Exit == nil && at > g.kernel.Uptime && (!found || at < next) {
				next, found = at, true
			}
		}
	}
	return next, found
}

func (g *Guest) finish(j *job, exit *wire.Exit) {
	if j.Exit == nil {
		exit.DurationMicros = (g.kernel.Uptime - j.Began).Microseconds()
		j.Exit, j.Input, j.InputClosed = exit, nil, true
		g.kernel.Desk.noteEnd(j)
	}
}

func (j *job) feed(request *wire.Write) (*wire.Taken, error) {
	data := request.GetData()
	switch id := request.GetId(); {
	case j.InputClosed || slices.Contains(j.Appended, id):
		return &wire.Taken{Offset: j.Taken, Closed: j.InputClosed}, nil
	case id != 0:
		j.Appended = append(j.Appended, id)
	case request.GetOffset() > j.Taken:
		return nil, invalid(fmt.Sprintf("input at offset %d would leave a gap: %d bytes were taken", request.GetOffset(), j.Taken))
	default:
		data = data[min(j.Taken-request.GetOffset(), uint64(len(data))):]
	}
	j.Input, j.Taken, j.InputClosed = append(j.Input, data...), j.Taken+uint64(len(data)), request.GetClose()
	return &wire.Taken{Offset: j.Taken, Closed: j.InputClosed}, nil
}

func (j *job) print(stream wire.Stream, data []byte) {
	if len(data) > 0 {
		j.Chunks = append(j.Chunks, &wire.Chunk{Stream: stream, Data: bytes.Clone(data)})
		j.End += uint64(len(data))
	}
}

// Write makes the job a writer of its standard output.
func (j *job) Write(data []byte) (int, error) {
	j.print(wire.Stream_STREAM_STDOUT, data)
	return len(data), nil
}

func (j *job) dropBefore(offset uint64) {
	for j.First < min(offset, j.End) {
		chunk := j.Chunks[0]
		size := min(uint64(len(chunk.Data)), offset-j.First)
		if chunk.Data, j.First = chunk.Data[size:], j.First+size; len(chunk.Data) == 0 {
			j.Chunks = j.Chunks[1:]
		}
	}
}

// outputFrom returns one reply's worth.
func (j *job) outputFrom(offset uint64) *wire.Output {
	from := min(max(offset, j.First), j.End)
	to, at := min(from+wire.MaxData, j.End), j.First
	output := &wire.Output{Offset: from}
	for _, chunk := range j.Chunks {
		next := at + uint64(len(chunk.Data))
		if low, high := max(at, from), min(next, to); low < high {
			output.Chunks = append(output.Chunks, &wire.Chunk{Stream: chunk.Stream, Data: chunk.Data[low-at : high-at]})
		}
		at = next
	}
	if to == j.End {
		output.Exit = j.Exit
	}
	return output
}
