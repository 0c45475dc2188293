package web

import (
	"crypto/rand"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"
)

const (
	ticketLife = 5 * time.Minute
	// ticketsEach bounds those of one token. A further one replaces the oldest.
	ticketsEach = 16
	// ticketHeader carries a ticket. No other site's page can send it.
	ticketHeader = "Forkd-Ticket"
)

// Tickets keep a token out of the URL that opens the browser, which other users can see in the list of processes.
// The zero value is ready.
type Tickets struct {
	mu     sync.Mutex
	tokens map[string]string
	issued map[string][]string
}

// Issue returns a ticket that gives the token once, for a few minutes.
func (t *Tickets) Issue(token string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.tokens == nil {
		t.tokens, t.issued = map[string]string{}, map[string][]string{}
	} else if len(t.issued[token]) >= ticketsEach {
		t.take(t.issued[token][0])
	}
	ticket := rand.Text()
	t.tokens[ticket], t.issued[token] = token, append(t.issued[token], ticket)
	time.AfterFunc(ticketLife, func() { t.lockAndTake(ticket) })
	return ticket
}

func (t *Tickets) lockAndTake(ticket string) string {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.take(ticket)
}

func (t *Tickets) take(ticket string) string {
	token, found := t.tokens[ticket]
	if !found {
		return ""
	}
	delete(t.tokens, ticket)
	if t.issued[token] = slices.DeleteFunc(t.issued[token], func(other string) bool { return other == ticket }); len(t.issued[token]) == 0 {
		delete(t.issued, token)
	}
	return token
}

func (t *Tickets) redeem(w http.ResponseWriter, r *http.Request) {
	if token := t.lockAndTake(r.Header.Get(ticketHeader)); token != "" {
		_, _ = io.WriteString(w, token)
	} else {
		http.Error(w, "This link has been used, or is too old. Run forkd ui again.", http.StatusUnauthorized)
	}
}
