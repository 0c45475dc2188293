package e2b

import (
	"cmp"
	"net/http"

	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

// What a cluster's router needs to know of E2B's requests.

// SandboxOf returns the sandbox of a request that is not for the control plane, or "" if it names none.
func (b *Bridge) SandboxOf(r *http.Request) (id string, isTraffic bool) {
	if !b.isForSandbox(r) {
		return "", false
	}
	_, id = b.Site(r)
	if id = cmp.Or(id, r.Header.Get(idHeader)); id != "" || !hasSignature(r) {
		return id, true
	} else if id, _, _ = b.findSigner(r, "", b.ownRecords()); id != "" {
		return id, true
	}
	// One at a time, since anybody can send a signature, and each asks all the nodes.
	b.searching.Lock()
	defer b.searching.Unlock()
	if r.Context().Err() == nil {
		id, _, _ = b.findSigner(r, "", recordsOf(b.Engine.Sandboxes.List(tenant.As(r.Context(), tenant.Admin), sandbox.Query{})))
	}
	return id, true
}

func (b *Bridge) ownRecords() []sandbox.Record {
	return recordsOf(b.Engine.Local.Select(sandbox.Query{Caller: tenant.Admin}))
}
