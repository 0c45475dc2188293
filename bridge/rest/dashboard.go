package rest

import (
	"context"
	"net/http"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/web"
)

type ticketInput struct{ token string }

func (in *ticketInput) Resolve(call huma.Context) []error {
	request, _ := humago.Unwrap(call)
	in.token, _ = tokenOf(request)
	return nil
}

func (s *server) dashboardRoutes() {
	registerJSON(s, route{"dashboard-link", http.MethodPost, "/v1/dashboard/links", "Make a link that signs a browser in as the caller, once", http.StatusCreated},
		func(_ context.Context, in *ticketInput) (api.DashboardLink, error) {
			return api.DashboardLink{Path: web.Path + "#ticket=" + s.tickets.Issue(in.token)}, nil
		})
}
