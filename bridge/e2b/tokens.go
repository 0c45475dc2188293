package e2b

import (
	"cmp"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/base64"
	"encoding/hex"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
	"github.com/forkd/forkd/core/tenant"
)

const (
	keyHeader     = "X-Api-Key"
	accessHeader  = "X-Access-Token"
	trafficHeader = "E2b-Traffic-Access-Token"
)

// TokenOf returns the token of a request for the control plane. It also takes a token as it is, for an SDK that does not check the key's form.
func TokenOf(r *http.Request) string {
	key := r.Header.Get(keyHeader)
	if digits, found := strings.CutPrefix(key, api.E2BKeyPrefix); found {
		if token, err := hex.DecodeString(digits); err == nil {
			return string(token)
		}
	}
	return key
}

// sign makes the token for one header and one sandbox. It names the API token that asked for it, and ends with that.
func sign(s *server.Server, header, sandboxID, tokenID string) string {
	return s.Sign("e2b", header, sandboxID, tokenID) + tokenID
}

// signedBy returns the id of the API token behind a header's token.
func (b *Bridge) signedBy(r *http.Request, header, sandboxID string) (tokenID string, ok bool) {
	return b.verify(r.Header.Get(header), header, sandboxID)
}

// verify is the reverse of sign.
func (b *Bridge) verify(given, header, sandboxID string) (tokenID string, ok bool) {
	const macDigits = 32
	tokenID = given[min(len(given), macDigits):]
	return tokenID, hmac.Equal([]byte(given), []byte(sign(b.Server, header, sandboxID, tokenID)))
}

// findSigner searches the sandboxes, since a signed URL need not name its own.
func (b *Bridge) findSigner(r *http.Request, only string, among []sandbox.Status) (sandboxID, tokenID string, err error) {
	query, operation := r.URL.Query(), "write"
	if r.Method == http.MethodGet || r.Method == http.MethodHead {
		operation = "read"
	}
	if len(r.URL.RawQuery) > maxSignedQuery {
		return "", "", errdefs.Invalid.Errorf("a signed URL's query is over the limit of %d bytes", maxSignedQuery)
	}
	for _, candidate := range among {
		for _, tokenID := range b.tokenIDsOf(candidate.Tenant) {
			if (only == "" || only == candidate.ID) && isSigned(query, operation, sign(b.Server, accessHeader, candidate.ID, tokenID)) {
				return candidate.ID, tokenID, checkExpiry(query.Get("signature_expiration"))
			}
		}
	}
	return "", "", errdefs.Unauthorized.Errorf("the signature is not that of a sandbox that exists")
}

const maxSignedQuery = 16 << 10

// tokenIDsOf returns those that can reach an owner's sandboxes. The first is the administrator's.
func (b *Bridge) tokenIDsOf(owner string) []string {
	ids := []string{""}
	found, _ := b.Engine.Tenants.Get(owner)
	for _, token := range found.Tokens {
		ids = append(ids, token.ID)
	}
	return ids
}

func isSigned(query url.Values, operation, accessToken string) bool {
	parts := []string{query.Get("path"), operation, query.Get("username"), accessToken}
	if expiry := query.Get("signature_expiration"); expiry != "" {
		parts = append(parts, expiry)
	}
	digest := sha256.Sum256([]byte(strings.Join(parts, ":")))
	return hmac.Equal([]byte(query.Get("signature")), []byte("v1_"+base64.RawStdEncoding.EncodeToString(digest[:])))
}

func checkExpiry(text string) error {
	if expiry, err := strconv.ParseInt(text, 10, 64); text != "" && (err != nil || expiry < time.Now().Unix()) {
		return errdefs.Unauthorized.Errorf("signature is already expired")
	}
	return nil
}

// SandboxOf tells a cluster's router the sandbox of a request that is not for the control plane, or "" if it names none.
func (b *Bridge) SandboxOf(r *http.Request) (id string, isTraffic bool) {
	if !b.isForSandbox(r) {
		return "", false
	}
	_, id = b.Site(r)
	if id = cmp.Or(id, r.Header.Get(idHeader)); id != "" || !hasSignature(r) {
		return id, true
	} else if id, _, _ = b.findSigner(r, "", b.ownSandboxes()); id != "" {
		return id, true
	}
	// One at a time, since anybody can send a signature, and each asks all the nodes.
	b.searching.Lock()
	defer b.searching.Unlock()
	if r.Context().Err() == nil {
		id, _, _ = b.findSigner(r, "", b.Engine.Sandboxes.List(tenant.As(r.Context(), tenant.Admin), sandbox.Query{}))
	}
	return id, true
}

func (b *Bridge) ownSandboxes() []sandbox.Status {
	return b.Engine.Local.Select(sandbox.Query{Caller: tenant.Admin})
}
