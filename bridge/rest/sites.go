package rest

import (
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"net/http"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/forkd/forkd/bridge/internal/guestproxy"
	"github.com/forkd/forkd/bridge/ws"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
)

// A site is a published port under a host name of its own, for a browser. It never leads to the API.

const (
	keyName         = "forkd_key"
	forwardedScheme = "X-Forwarded-Proto"
)

var cookieDomain = regexp.MustCompile(`(?i);\s*domain\s*=[^;]*`)

func (s *server) siteKey(id string, port sandbox.Port) string {
	mac := hmac.New(sha256.New, []byte(s.Token))
	fmt.Fprintln(mac, "site", id, port.Port, port.HostAddr)
	return hex.EncodeToString(mac.Sum(nil)[:16])
}

func (s *server) siteURL(scheme, daemonHost, id string, port sandbox.Port) string {
	host := fmt.Sprintf("%d-%s.%s", port.Port, id, s.Engine.Config.ProxyDomain)
	if daemonPort := (&url.URL{Host: daemonHost}).Port(); daemonPort != "" {
		host += ":" + daemonPort
	}
	return (&url.URL{Scheme: scheme, Host: host, Path: "/", RawQuery: keyName + "=" + s.siteKey(id, port)}).String()
}

// withSites serves the requests whose host is a site's, and passes on the others.
func (s *server) withSites(others http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if port, id := guestproxy.Site(r.Host, s.Engine.Config.ProxyDomain); port != "" {
			s.serveSite(w, r, id, port)
		} else {
			others.ServeHTTP(w, r)
		}
	})
}

func (s *server) serveSite(w http.ResponseWriter, r *http.Request, id, number string) {
	key := r.URL.Query().Get(keyName)
	remembered := key == ""
	if cookie, err := r.Cookie(keyName); remembered && err == nil {
		key = cookie.Value
	}
	status, _ := s.Engine.Sandboxes.Get(r.Context(), id) // without a key, a missing sandbox looks like any other
	index := slices.IndexFunc(status.Ports, func(port sandbox.Port) bool {
		return strconv.Itoa(int(port.Port)) == number && hmac.Equal([]byte(key), []byte(s.siteKey(id, port)))
	})
	if index < 0 {
		writeError(w, toAPI(errdefs.Unauthorized.Errorf("open the whole url of a port that is published, with its %s", keyName)))
		return
	}
	if err := ws.CheckOrigin(r); err != nil {
		writeError(w, toAPI(err))
		return
	}
	s.proxy(w, r, id, status.Ports[index].Port, func(out *http.Request) {
		out.URL.RawQuery = withoutKey(out.URL.RawQuery, "&")
		if out.Header.Set("Cookie", withoutKey(out.Header.Get("Cookie"), "; ")); out.Header.Get("Cookie") == "" {
			out.Header.Del("Cookie")
		}
	}, func(reply http.Header) {
		for i, cookie := range reply["Set-Cookie"] { // one site's cookies are not for its siblings
			reply["Set-Cookie"][i] = cookieDomain.ReplaceAllString(cookie, "")
		}
		if !remembered {
			secure := r.TLS != nil || r.Header.Get(forwardedScheme) == "https"
			reply.Add("Set-Cookie", (&http.Cookie{Name: keyName, Value: key, Path: "/", HttpOnly: true, Secure: secure, SameSite: http.SameSiteLaxMode}).String())
		}
	})
}

func withoutKey(pairs, separator string) string {
	return strings.Join(slices.DeleteFunc(strings.Split(pairs, separator), func(pair string) bool { return strings.HasPrefix(pair, keyName+"=") }), separator)
}
