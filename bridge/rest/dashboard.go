package rest

import (
	"context"
	"net/http"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/bridge/web"
)

func addDashboardRoutes(m *mux, tickets *web.Tickets) {
	registerJSON(m, route{"dashboard-link", http.MethodPost, "/v1/dashboard/links", "Make a link that signs a browser in as the caller, once", http.StatusCreated},
		func(_ context.Context, in *rawRequest) (api.DashboardLink, error) {
			token, _ := server.BearerToken(in.request)
			return api.DashboardLink{Path: web.Path + "#ticket=" + tickets.Issue(token)}, nil
		})
}
