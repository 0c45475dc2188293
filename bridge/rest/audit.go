package rest

import (
	"bufio"
	"cmp"
	"fmt"
	"net"
	"net/http"
	"strings"
	"time"

	"github.com/forkd/forkd/core/tenant/audit"
)

// audited records each call of the API when it has ended, also one that was refused or broke off.
func (s *server) audited(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == healthPath {
			next.ServeHTTP(w, r)
			return
		}
		began := time.Now()
		entry := &audit.Entry{Time: began.UTC(), Role: "none", Remote: r.RemoteAddr, Method: fmt.Sprintf("%.16s", r.Method)}
		defer func() {
			_, pattern := s.guard.routes.Handler(r)
			if entry.Route = cmp.Or(entry.Route, pattern[strings.Index(pattern, " ")+1:]); entry.Role != "none" && entry.Object == nil {
				entry.Object = namesIn(r.URL.EscapedPath(), entry.Route)
			}
			entry.DurationMS = float64(time.Since(began).Microseconds()) / 1000
			s.Engine.Audit.Write(entry)
		}()
		next.ServeHTTP(auditedReply{w, entry}, r.WithContext(audit.With(r.Context(), entry)))
		entry.Status = cmp.Or(entry.Status, http.StatusOK)
	})
}

// namesIn leaves out the rest of a proxied path, which is the guest's business and may hold a key.
func namesIn(path, route string) map[string]string {
	names, given := map[string]string{}, strings.Split(path, "/")
	for i, segment := range strings.Split(route, "/") {
		if name, ok := strings.CutPrefix(segment, "{"); ok && i < len(given) && !strings.HasSuffix(name, "...}") {
			names[strings.TrimSuffix(name, "}")] = fmt.Sprintf("%.80s", given[i])
		}
	}
	return names
}

// auditedReply notes the status. Flush and Hijack are for the libraries that do not unwrap.
type auditedReply struct {
	http.ResponseWriter
	entry *audit.Entry
}

func (w auditedReply) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w auditedReply) WriteHeader(status int) {
	w.entry.Status = status
	w.ResponseWriter.WriteHeader(status)
}

func (w auditedReply) Flush() { _ = http.NewResponseController(w.ResponseWriter).Flush() }

func (w auditedReply) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.entry.Status = http.StatusSwitchingProtocols
	return http.NewResponseController(w.ResponseWriter).Hijack()
}
