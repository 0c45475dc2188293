package server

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

// Audit serves a request, and records it when it has ended, also if it was rejected or broke off. The handler notes the route.
func (s *Server) Audit(w http.ResponseWriter, r *http.Request, handler http.Handler) {
	began := time.Now()
	entry := &audit.Entry{Time: began.UTC(), Role: "none", Remote: r.RemoteAddr, Method: fmt.Sprintf("%.16s", r.Method)}
	defer func() {
		if entry.Role != "none" && entry.Object == nil {
			entry.Object = namesIn(r.URL.EscapedPath(), entry.Route)
		}
		entry.DurationMS = float64(time.Since(began).Microseconds()) / 1000
		s.Engine.Audit.Write(entry)
	}()
	handler.ServeHTTP(auditedReply{w, entry}, r.WithContext(audit.With(r.Context(), entry)))
	entry.Status = cmp.Or(entry.Status, http.StatusOK)
}

// Match returns the pattern that a request has among the routes, or "", and notes it for the audit log.
func Match(routes *http.ServeMux, r *http.Request) string {
	_, pattern := routes.Handler(r)
	audit.Of(r.Context()).Route = pattern[strings.Index(pattern, " ")+1:]
	return pattern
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
