package agent

import (
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/guest/wire"
)

// hostServer has no launcher and no interpreter, so it cannot touch the machine that tests it.
func hostServer() *server { return &server{incarnation: 42, jobs: map[uint64]*job{}} }

// emptyStart is for a job that fails before it would launch anything.
func emptyStart(id uint64) *wire.Start {
	return &wire.Start{Job: id, Work: &wire.Start_Command{Command: &wire.Command{}}}
}

func TestARepeatedStartFindsTheSameJob(t *testing.T) {
	s := hostServer()
	first, err := s.start(emptyStart(1))
	require.NoError(t, err)
	assert.Equal(t, "the command is empty", first.read(0, true).GetExit().GetFailure())
	again, err := s.start(emptyStart(1))
	require.NoError(t, err)
	assert.Same(t, first, again)
}

func TestAStartThatItsReleaseOvertookDoesNotRun(t *testing.T) {
	s := hostServer()
	for id := range uint64(2 * rememberedReleases) {
		s.release(id + 1)
	}
	for id := uint64(rememberedReleases + 1); id <= 2*rememberedReleases; id++ {
		_, err := s.start(emptyStart(id))
		require.ErrorIs(t, err, errUnknownJob)
	}
	assert.Empty(t, s.jobs)
}

func TestAReleaseStopsAndForgetsTheJob(t *testing.T) {
	s, running := hostServer(), newJob(0)
	s.jobs[1] = running
	running.write(wire.Stream_STREAM_STDOUT, []byte("unread"))
	reply := s.handle(&wire.Request{Release: []uint64{1, 1}, Op: &wire.Request_Read{Read: &wire.Read{Job: 1}}})
	assert.Contains(t, reply.GetError(), "no such job")
	assert.Empty(t, running.chunks)
	select {
	case <-running.stopped:
	default:
		t.Error("the job was not told to stop")
	}
}

func TestRepeatedInputAddsNothing(t *testing.T) {
	j := newJob(0)
	taken, err := j.input.write(&wire.Write{Data: []byte("a")})
	require.NoError(t, err)
	require.True(t, taken.GetClosed(), "it has no stdin")
	stdin, err := commandInput(j, &wire.Command{Stdin: true})
	require.NoError(t, err)
	defer stdin.Close()
	_, err = j.input.write(&wire.Write{Offset: 1, Data: []byte("b")})
	require.Error(t, err, "it would leave a gap")
	appended, last := &wire.Write{Id: 7, Data: []byte("d")}, &wire.Write{Offset: 2, Data: []byte("cde"), Close: true}
	for _, write := range []*wire.Write{{Data: []byte("abc")}, {Data: []byte("abc")}, appended, appended, last, last} {
		taken, err = j.input.write(write)
		require.NoError(t, err)
	}
	assert.EqualValues(t, 5, taken.GetOffset())
	got, err := io.ReadAll(stdin)
	require.NoError(t, err)
	assert.Equal(t, "abcde", string(got))
}

func TestANewSessionCanFollowHalfARequest(t *testing.T) {
	host, guest := net.Pipe()
	defer host.Close()
	go func() { _ = serve(hostServer(), guest) }()
	reader := wire.NewReader(host, wire.MaxReply)
	send := func(data []byte) {
		_, err := host.Write(data)
		require.NoError(t, err)
	}
	for session := uint64(1); session <= 2; session++ {
		send(wire.Hello{Version: wire.Version, Session: session}.Bytes())
		hello, err := reader.Hello()
		require.NoError(t, err)
		assert.Equal(t, wire.Hello{Version: wire.Version, Session: session, Agent: 42}, hello)

		// To an old agent, a newer host's request has no operation.
		frame, err := wire.Frame(session, &wire.Request{Id: 9})
		require.NoError(t, err)
		send(frame)
		var reply wire.Reply
		require.NoError(t, reader.Message(session, &reply))
		assert.EqualValues(t, 9, reply.GetId())
		assert.Contains(t, reply.GetError(), "too old")
		send(frame[:len(frame)/2])
	}
}
