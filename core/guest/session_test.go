package guest

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"net"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest/wire"
)

const alphabet = "abcdefghijklmnopqrstuvwxyz"

func expectAlphabet(t *testing.T, client *Client) {
	t.Helper()
	capture := Capture{Limit: 1000}
	exit, err := client.Run(t.Context(), Command{Args: []string{"print"}}, capture.Sink())
	assert.NoError(t, err)
	assert.EqualValues(t, 7, exit.GetCode())
	assert.Equal(t, alphabet, string(capture.Bytes(wire.Stream_STREAM_STDOUT)))
}

func runDiscarding(ctx context.Context, client *Client, command Command) error {
	_, err := client.Run(ctx, command, new(Capture).Sink())
	return err
}

func TestOutputIsNeitherLostNorRepeatedWhenSessionsBreak(t *testing.T) {
	for seed := range uint64(30) {
		synctest.Test(t, func(t *testing.T) {
			agent, client := newStandIn(t, func(call standInCall) *wire.Reply {
				random := rand.New(rand.NewPCG(seed, uint64(call.count)))
				if call.count > 1 && random.IntN(2) == 0 {
					return call.printed(alphabet)
				}
				frame := call.frame(t, call.printed(alphabet))
				_, _ = call.conn.Write(frame[:random.IntN(len(frame))])
				call.conn.Close()
				return nil
			})
			expectAlphabet(t, client)
			jobs := agent.startedJobs()
			assert.Greater(t, len(jobs), 1)
			assert.Len(t, slices.Compact(jobs), 1, "every Start must name the same job")
		})
	}
}

func TestGarbageEndsTheSessionAndNotTheCall(t *testing.T) {
	for _, garbage := range [][]byte{
		{0xff, 0xff, 0xff, 0xff},
		make([]byte, 12),
		wire.Hello{Version: wire.Version}.Bytes(),
	} {
		synctest.Test(t, func(t *testing.T) {
			agent, client := newStandIn(t, func(call standInCall) *wire.Reply {
				if call.count == 3 {
					_, _ = call.conn.Write(garbage)
					return nil
				}
				return call.printed(alphabet)
			})
			expectAlphabet(t, client)
			assert.Equal(t, 2, agent.dialCount())
		})
	}
}

func TestASuspendedCallWaitsAndThenCarriesOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, client := newStandIn(t, func(call standInCall) *wire.Reply {
			if call.count == 3 {
				return nil
			}
			return call.printed(alphabet)
		})
		var running sync.WaitGroup
		running.Go(func() { expectAlphabet(t, client) })
		synctest.Wait()
		resume, err := client.Suspend(t.Context())
		require.NoError(t, err)
		time.Sleep(2 * patience)
		assert.Equal(t, 1, agent.dialCount())
		resume()
		running.Wait()
		assert.Len(t, agent.startedJobs(), 1)
	})
}

func TestAStartIsNotSentAgainToANewAgent(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var agent *standIn
		agent, client := newStandIn(t, func(call standInCall) *wire.Reply {
			if call.count > 1 {
				return call.printed(alphabet)
			}
			agent.changeHello(wire.Hello{Version: wire.Version, Agent: 2})
			call.conn.Close()
			return nil
		})
		err := runDiscarding(t.Context(), client, Command{})
		require.ErrorIs(t, err, errdefs.Unavailable)
		assert.ErrorContains(t, err, "outcome is lost")
		assert.Len(t, agent.startedJobs(), 1)
		expectAlphabet(t, client)
	})
}

func TestANewerAgentIsRefusedAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, client := newStandIn(t, func(standInCall) *wire.Reply { return &wire.Reply{} })
		agent.changeHello(wire.Hello{Version: wire.Version + 1})
		_, err := client.Ping(t.Context())
		require.ErrorIs(t, err, errdefs.Unsupported)
		assert.Equal(t, 1, agent.dialCount())
	})
}

func TestAGuestThatMisbehavesIsUnavailable(t *testing.T) {
	for words, reply := range map[string]*wire.Reply{
		"late with its answer": nil,
		"reports: no such job": {Error: "no such job"},
		"lost output":          {Result: &wire.Reply_Output{Output: &wire.Output{Offset: 5}}},
		"output at byte 0":     {},
	} {
		synctest.Test(t, func(t *testing.T) {
			_, client := newStandIn(t, func(standInCall) *wire.Reply { return reply })
			err := runDiscarding(t.Context(), client, Command{Timeout: time.Second})
			require.ErrorIs(t, err, errdefs.Unavailable)
			assert.ErrorContains(t, err, words)
		})
	}
}

func TestOnlyABootIsAwaitedBeyondPatience(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, _ := newStandIn(t, nil)
		booted := time.Now().Add(2 * patience)
		client := NewClient(func(ctx context.Context) (net.Conn, error) {
			if time.Now().Before(booted) {
				return nil, errors.New("not yet")
			}
			return agent.dial(ctx)
		})
		defer client.Close(errors.New("the test is over"))
		require.ErrorIs(t, client.Sync(t.Context()), errdefs.Unavailable)
		assert.NoError(t, client.AwaitBoot(t.Context()))
	})
}

func TestCloseFailsCallsWithItsCause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, client := newStandIn(t, func(standInCall) *wire.Reply { return nil })
		killed := errors.New("killed")
		time.AfterFunc(time.Second, func() { client.Close(killed) })
		assert.ErrorIs(t, client.Sync(t.Context()), killed, "in flight")
		assert.ErrorIs(t, client.Sync(t.Context()), killed, "afterwards")
	})
}

func TestAFinishedJobIsReleasedOnceByTheNextRequest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		agent, client := newStandIn(t, func(call standInCall) *wire.Reply { return call.printed("") })
		require.NoError(t, runDiscarding(t.Context(), client, Command{}))
		require.NoError(t, errors.Join(client.Sync(t.Context()), client.Sync(t.Context())))
		assert.Equal(t, agent.startedJobs(), agent.received()[1].GetRelease())
		assert.Empty(t, agent.received()[2].GetRelease())
	})
}

func TestACancelledJobIsReleasedWithoutAnotherCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		agent, client := newStandIn(t, func(standInCall) *wire.Reply { cancel(); return nil })
		require.ErrorIs(t, runDiscarding(ctx, client, Command{}), context.Canceled)
		synctest.Wait()
		require.Len(t, agent.received(), 2)
		assert.Equal(t, agent.startedJobs(), agent.received()[1].GetRelease())
	})
}

func TestStdinArrivesWholeAcrossABreak(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		stdin := bytes.Repeat([]byte(alphabet), 2*wire.MaxData/len(alphabet)+1)
		agent, client := newStandIn(t, func(call standInCall) *wire.Reply {
			switch {
			case call.GetStart() != nil:
				return call.printed(alphabet)
			case call.count == 4:
				call.conn.Close()
			case call.GetWrite() != nil:
				return &wire.Reply{}
			}
			return nil
		})
		// The command never ends, so all of its input is sent.
		require.Error(t, runDiscarding(t.Context(), client, Command{Stdin: bytes.NewReader(stdin), Timeout: time.Second}))
		assert.Equal(t, 2, agent.dialCount())
		var got []byte
		closed := false
		for _, request := range agent.received() {
			if write := request.GetWrite(); write != nil {
				got, closed = append(got[:write.GetOffset()], write.GetData()...), write.GetClose()
				assert.Equal(t, len(got) == len(stdin), closed)
			}
		}
		assert.True(t, closed && bytes.Equal(stdin, got))
	})
}

func TestASilentGuestDoesNotHoldUpItsSuspension(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := NewClient(func(context.Context) (net.Conn, error) {
			conn, _ := net.Pipe()
			return conn, nil
		})
		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() { assert.ErrorIs(t, client.Sync(t.Context()), errdefs.Unavailable) })
		}
		synctest.Wait()
		began := time.Now()
		resume, err := client.Suspend(t.Context())
		require.NoError(t, err)
		require.Equal(t, began, time.Now())
		resume()
		callers.Wait()
	})
}

func TestRepliesThatNobodyAskedForEndTheSession(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sent := 0
		_, client := newStandIn(t, func(call standInCall) *wire.Reply {
			for frame := call.frame(t, &wire.Reply{}); sent < 100; sent++ {
				if _, err := call.conn.Write(frame); err != nil {
					break
				}
			}
			return nil
		})
		_ = client.Sync(t.Context())
		synctest.Wait()
		require.Less(t, sent, 100)
	})
}

func TestNoCallIsAnsweredBetweenTheLastSyncAndTheSnapshot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var held *standInCall
		_, client := newStandIn(t, func(call standInCall) *wire.Reply {
			if call.count == 1 {
				held = &call
				return nil
			} else if call.GetSync() != nil { // its write may have come too late for this sync
				_, _ = call.conn.Write(held.frame(t, &wire.Reply{}))
			}
			return &wire.Reply{}
		})
		answered := make(chan error, 2)
		ping := func() { _, err := client.Ping(t.Context()); answered <- err }
		go ping()
		synctest.Wait()
		require.NoError(t, client.SyncLast(t.Context()))
		go ping()
		synctest.Wait()
		require.Empty(t, answered)

		resume, err := client.Suspend(t.Context())
		require.NoError(t, err)
		resume()
		require.NoError(t, errors.Join(<-answered, <-answered))
	})
}
