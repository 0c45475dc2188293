// Package idempotency lets a call be sent again under the same key without being carried out again.
//
// The Ledger is in memory, so that no call waits for a disk. What must hold across
// daemons is tied to the call's ID instead: sandboxes record it, and guests know their jobs by it.
package idempotency

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/tenant"
)

// What is kept for each caller, so that none can push out another's.
const (
	keptFor        = 10 * time.Minute
	maxKeptCalls   = 100_000
	maxKeptBytes   = 32 << 20
	maxKeyLength   = 255
	errReplyIsGone = "the call with this Idempotency-Key was carried out, and its reply is no longer kept"
)

// ID stands for a caller, a key and a request. It is 0 for a call without a key.
type ID uint64

type idKey struct{}

// Of returns the ID of the call that ctx belongs to.
func Of(ctx context.Context) ID {
	id, _ := ctx.Value(idKey{}).(ID)
	return id
}

// With is for a node that does part of another's call.
func With(ctx context.Context, id ID) context.Context { return context.WithValue(ctx, idKey{}, id) }

// Reply is what a call was answered with.
type Reply struct {
	Status int
	Header map[string][]string
	Body   []byte
}

// Ledger knows the recent calls that had a key. The zero value is ready.
type Ledger struct {
	mu    sync.Mutex
	books map[string]*book
}

type book struct {
	calls map[string]*call
	// ended are the oldest first, and the first dropped of them have lost their replies.
	ended   []*call
	dropped int
	bytes   int
	expiry  *time.Timer
}

type call struct {
	key   string
	id    ID
	over  chan struct{}
	at    time.Time
	reply *Reply
}

// Do calls run, unless the key has a reply already: then it returns that. It waits for a call with the
// key that is under way. run returns nil if it had no effect, which leaves the key free.
func (l *Ledger) Do(ctx context.Context, key string, request []byte, run func(context.Context) *Reply) (earlier *Reply, err error) {
	if len(key) > maxKeyLength || key == "" || strings.ContainsFunc(key, func(r rune) bool { return r < ' ' || r > '~' }) {
		return nil, errdefs.Invalid.Errorf("Idempotency-Key must be 1 to %d printable ASCII characters", maxKeyLength)
	}
	caller, hash := tenant.Caller(ctx), sha256.New()
	fmt.Fprintf(hash, "%q %q ", caller, key)
	hash.Write(request)
	mine := &call{key: key, id: ID(binary.BigEndian.Uint64(hash.Sum(nil)) | 1), over: make(chan struct{})}
	for {
		b, first := l.begin(caller, mine)
		if first == mine {
			var reply *Reply
			defer func() { l.end(b, mine, reply) }()
			reply = run(With(ctx, mine.id))
			return nil, nil
		} else if first.id != mine.id {
			return nil, errdefs.Invalid.Errorf("this Idempotency-Key was used for another request")
		}
		select {
		case <-first.over:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
		if reply, kept := l.replyOf(first); reply != nil {
			return reply, nil
		} else if kept {
			return nil, errdefs.Conflict.Errorf(errReplyIsGone)
		}
	}
}

func (l *Ledger) begin(caller string, c *call) (*book, *call) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.books == nil {
		l.books = map[string]*book{}
	}
	b := l.books[caller]
	if b == nil {
		b = &book{calls: map[string]*call{}}
		b.expiry = time.AfterFunc(keptFor, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			b.trim()
		})
		l.books[caller] = b
	}
	if b.calls[c.key] == nil {
		b.calls[c.key] = c
	}
	return b, b.calls[c.key]
}

func (l *Ledger) end(b *book, c *call, reply *Reply) {
	defer close(c.over)
	l.mu.Lock()
	defer l.mu.Unlock()
	if reply == nil {
		delete(b.calls, c.key)
		return
	}
	c.at, b.ended = time.Now(), append(b.ended, c)
	if len(reply.Body) <= maxKeptBytes { // or it would push out all the others, and then itself
		c.reply, b.bytes = reply, b.bytes+len(reply.Body)
	}
	b.trim()
}

func (l *Ledger) replyOf(c *call) (reply *Reply, kept bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return c.reply, !c.at.IsZero()
}

func (b *book) trim() {
	for ; b.bytes > maxKeptBytes; b.dropped++ {
		b.dropReply(b.ended[b.dropped])
	}
	for len(b.ended) > 0 {
		oldest := b.ended[0]
		if left := keptFor - time.Since(oldest.at); left > 0 && len(b.ended) <= maxKeptCalls {
			b.expiry.Reset(left)
			return
		}
		b.dropReply(oldest)
		delete(b.calls, oldest.key)
		b.ended[0] = nil
		b.ended, b.dropped = b.ended[1:], max(b.dropped-1, 0)
	}
}

func (b *book) dropReply(c *call) {
	if c.reply != nil {
		b.bytes -= len(c.reply.Body)
		c.reply = nil
	}
}

// Erase forgets the caller's calls.
func (l *Ledger) Erase(ctx context.Context) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if b := l.books[tenant.Caller(ctx)]; b != nil {
		b.expiry.Stop()
		delete(l.books, tenant.Caller(ctx))
	}
	return nil
}
