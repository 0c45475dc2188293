package guest

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/guest/wire"
)

// clockTolerance is the longest round trip after which the clock that it carried counts as right.
const clockTolerance = 500 * time.Millisecond

// Identity is what Renew gives a guest, besides the time and fresh randomness.
type Identity struct {
	// Hostname also gives the machine id, so that both last through a rollback. Without one both stay.
	Hostname string
	// Reseed also reseeds the warm interpreter's generators.
	Reseed bool
	// Online says that the guest's link leads somewhere.
	Online bool
	// Woken says that the guest is the same sandbox as when it was saved, so its jobs still have their callers.
	Woken bool
	// HasVolumes keeps the snapshot's mounts for Mount to decide on.
	HasVolumes bool
	// Attended says that AwaitAsks will follow.
	Attended bool
}

// Renew makes the guest a machine of its own.
func (c *Client) Renew(ctx context.Context, identity Identity) error {
	machineID := sha256.Sum256([]byte(identity.Hostname))
	renew := &wire.Renew{
		Entropy: make([]byte, 32), Hostname: identity.Hostname, MachineId: hex.EncodeToString(machineID[:16]),
		Reseed: identity.Reseed, Online: identity.Online, KeepJobs: identity.Woken, HasVolumes: identity.HasVolumes, Attended: identity.Attended,
	}
	rand.Read(renew.Entropy)
	err := c.sendTime(ctx, func(unixNanos int64) *wire.Request {
		renew.UnixNanos = unixNanos
		return &wire.Request{Op: &wire.Request_Renew{Renew: renew}}
	})
	if err != nil {
		return fmt.Errorf("renewing the guest's identity: %w", err)
	}
	return nil
}

// SetClock gives the guest the host's time.
func (c *Client) SetClock(ctx context.Context) error { return c.sendTime(ctx, setClock) }

func setClock(unixNanos int64) *wire.Request {
	return &wire.Request{Op: &wire.Request_SetClock{SetClock: &wire.SetClock{UnixNanos: unixNanos}}}
}

// sendTime sets the clock again if, on a busy host, the time may have been stale when it arrived.
func (c *Client) sendTime(ctx context.Context, request func(unixNanos int64) *wire.Request) error {
	ctx, cancel := withPatience(ctx, 0)
	defer cancel()
	// Connecting is the slow part of waking, so the time is read after it.
	err := c.AwaitBoot(ctx)
	for tries := 0; err == nil && tries < 4; tries, request = tries+1, setClock {
		sent := time.Now()
		if _, err = c.call(ctx, request(sent.UnixNano())); time.Since(sent) <= clockTolerance {
			break
		}
	}
	return err
}
