package web

import (
	"crypto/rand"
	"io"
	"maps"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/keyed"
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
	// issuing keeps a token within ticketsEach.
	issuing sync.Mutex
	open    keyed.Table[grant]
}

type grant struct {
	token string
	at    time.Time
}

// Issue returns a ticket that gives the token once, for a few minutes.
func (t *Tickets) Issue(token string) string {
	t.issuing.Lock()
	defer t.issuing.Unlock()
	own := t.open.All()
	maps.DeleteFunc(own, func(_ string, other grant) bool { return other.token != token })
	if len(own) >= ticketsEach {
		t.open.Take(slices.MinFunc(slices.Collect(maps.Keys(own)), func(a, b string) int { return own[a].at.Compare(own[b].at) }))
	}
	ticket := rand.Text()
	t.open.Put(ticket, grant{token, time.Now()})
	time.AfterFunc(ticketLife, func() { t.open.Take(ticket) })
	return ticket
}

func (t *Tickets) redeem(w http.ResponseWriter, r *http.Request) {
	if token := t.open.Take(r.Header.Get(ticketHeader)).token; token != "" {
		_, _ = io.WriteString(w, token)
	} else {
		http.Error(w, "This link has been used, or is too old. Run forkd ui again.", http.StatusUnauthorized)
	}
}
