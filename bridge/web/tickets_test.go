package web

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestATicketGivesItsTokenOnceUnlessReplacedOrOld(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var tickets Tickets
		redeem := func(ticket string) *httptest.ResponseRecorder {
			request, reply := httptest.NewRequest(http.MethodPost, Path+"session", nil), httptest.NewRecorder()
			request.Header.Set(ticketHeader, ticket)
			Handler(&tickets).ServeHTTP(reply, request)
			return reply
		}
		other := tickets.Issue("other")
		var own []string
		for range ticketsEach + 1 {
			time.Sleep(time.Second)
			own = append(own, tickets.Issue("own"))
		}
		require.Equal(t, http.StatusUnauthorized, redeem(own[0]).Code, "the oldest is replaced")
		require.Equal(t, "other", redeem(other).Body.String())
		require.Equal(t, "own", redeem(own[1]).Body.String())
		require.Equal(t, http.StatusUnauthorized, redeem(own[1]).Code, "it has been used")
		time.Sleep(ticketLife)
		require.Equal(t, http.StatusUnauthorized, redeem(own[2]).Code, "it is too old")
	})
}
