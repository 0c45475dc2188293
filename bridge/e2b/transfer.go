package e2b

import (
	"cmp"
	"compress/gzip"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"path"
	"strings"

	"github.com/forkd/forkd/bridge/server"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

const (
	metadataHeader                   = "X-Metadata-"
	maxMetadataKey, maxMetadataBytes = 246, 4096
	maxUploadedFiles                 = 100_000
)

type uploaded struct {
	Name     string            `json:"name"`
	Type     string            `json:"type"`
	Path     string            `json:"path"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

func (g *guestServer) transferRoutes() {
	route(g.envd, "GET /health", func(http.ResponseWriter, *http.Request, none) (reply, error) { return noContent, nil })
	g.envd.HandleFunc("GET "+filesPath, g.download)
	g.envd.HandleFunc("POST "+filesPath, func(w http.ResponseWriter, r *http.Request) {
		files, err := g.upload(r)
		reply{http.StatusOK, files}.send(w, r, asE2BSeesIt(err))
	})
}

// transferOf takes the user from the query, as these routes do.
func transferOf(r *http.Request) (c call, name string) {
	query, t := r.URL.Query(), targetOf(r.Context())
	return call{t, t.userOr(query.Get("username")), r.Header}, query.Get("path")
}

// download never lets a browser show a guest's file, since the origin may be the dashboard's.
func (g *guestServer) download(w http.ResponseWriter, r *http.Request) {
	c, name := transferOf(r)
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": path.Base(name)}))
	err := server.Download(w, r, "application/octet-stream", func(output *server.LateReply) error {
		return g.onFile(r.Context(), c, name, func(client *guest.Client, file guest.Path) error { return client.ReadFile(r.Context(), file, output) })
	})
	if err != nil {
		w.Header().Del("Content-Disposition")
		WriteError(w, r, asE2BSeesIt(err))
	}
}

func (g *guestServer) upload(r *http.Request) (files []uploaded, err error) {
	c, name := transferOf(r)
	metadata, err := metadataOf(r.Header)
	if err != nil {
		return nil, err
	}
	var body io.Reader = r.Body
	if encoding := r.Header.Get("Content-Encoding"); encoding == "gzip" {
		if body, err = gzip.NewReader(body); err != nil {
			return nil, errdefs.Invalid.Errorf("the upload is not gzip: %s", err.Error())
		}
	} else if encoding != "" && encoding != "identity" {
		return nil, unsupported("a Content-Encoding other than gzip")
	}
	kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		file, err := g.write(r, c, name, metadata, body)
		return []uploaded{file}, err
	}
	files = []uploaded{}
	for parts := multipart.NewReader(body, parameters["boundary"]); len(files) <= maxUploadedFiles; {
		part, err := parts.NextRawPart()
		if err == io.EOF { //nolint:errorlint // one that is wrapped is an upload that was cut off
			return files, nil
		} else if err != nil {
			return nil, errdefs.Invalid.Errorf("the upload is malformed: %.200s", err)
		} else if part.FormName() != "file" {
			continue
		} else if name != "" && len(files) > 0 { // which also keeps a signed URL to its own file
			return nil, errdefs.Invalid.Errorf("an upload with a path takes one file")
		}
		// FileName would drop the directories.
		_, disposition, _ := mime.ParseMediaType(part.Header.Get("Content-Disposition"))
		file, err := g.write(r, c, cmp.Or(name, disposition["filename"]), metadata, part)
		if files = append(files, file); err != nil {
			return nil, err
		}
	}
	return nil, errdefs.TooLarge.Errorf("an upload has at most %d files", maxUploadedFiles)
}

func (g *guestServer) write(r *http.Request, c call, name string, metadata map[string]string, content io.Reader) (uploaded, error) {
	if name == "" {
		return uploaded{}, errdefs.Invalid.Errorf("the upload has no path")
	}
	err := g.onFile(r.Context(), c, name, func(client *guest.Client, file guest.Path) error {
		return client.WriteOpenly(r.Context(), file, metadata, server.Upload{Content: content, Fault: "was cut off or is damaged"})
	})
	var written entry
	if err == nil {
		written, err = g.stat(r.Context(), c, name)
	}
	return uploaded{written.Name, "file", written.Path, written.Metadata}, err
}

func metadataOf(header http.Header) (map[string]string, error) {
	metadata, budget := map[string]string{}, maxMetadataBytes
	for name, values := range header {
		if key, found := strings.CutPrefix(name, metadataHeader); found {
			isPlain := !strings.ContainsFunc(values[0], func(r rune) bool { return r < ' ' || r > '~' })
			if budget -= len(key) + len(values[0]); key == "" || len(key) > maxMetadataKey || budget < 0 || !isPlain {
				return nil, errdefs.Invalid.Errorf("metadata is printable ASCII, with keys of 1 to %d bytes and %d bytes in all", maxMetadataKey, maxMetadataBytes)
			}
			metadata[strings.ToLower(key)] = values[0]
		}
	}
	return metadata, nil
}
