// Package web serves the dashboard: static files that call the REST API with the user's token, as any client does.
package web

import (
	"embed"
	"io/fs"
	"net/http"
	"path"
	"strings"
)

// Path is where the dashboard lives.
const Path = "/ui/"

// policy allows the dashboard's own files and calls, and no way to turn text into markup or code.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"

//go:embed static
var static embed.FS

// Owns reports whether a request is for the dashboard.
func Owns(r *http.Request) bool {
	return r.URL.Path == "/" || strings.HasPrefix(path.Clean(r.URL.Path)+"/", Path)
}

// Handler serves the dashboard to anybody, since its files hold nothing of a daemon's.
func Handler(tickets *Tickets) http.Handler {
	files, _ := fs.Sub(static, "static")
	routes := http.NewServeMux()
	routes.Handle("GET "+Path, http.StripPrefix(Path, http.FileServerFS(files)))
	routes.HandleFunc("GET /{$}", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Location", "."+Path) // relative, for a proxy that adds a prefix
		w.WriteHeader(http.StatusFound)
	})
	routes.HandleFunc("POST "+Path+"session", tickets.redeem)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range map[string]string{
			"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer",
			"Cross-Origin-Opener-Policy": "same-origin", "Cache-Control": "no-store",
		} {
			w.Header().Set(name, value)
		}
		routes.ServeHTTP(w, r)
	})
}
