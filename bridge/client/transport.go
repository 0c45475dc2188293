package client

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/url"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

// transport carries a client's requests and websockets.
type transport struct {
	url, token string
	http       *http.Client
	// tls is for websockets, which must not offer HTTP/2.
	tls *tls.Config
}

// send streams content if it is a reader, and otherwise sends it as JSON. nil is no body.
func (t *transport) send(ctx context.Context, method, path string, header http.Header, content any) (*http.Response, error) {
	body, isStream := content.(io.Reader)
	if !isStream && content != nil {
		var text bytes.Buffer
		encoder := json.NewEncoder(&text)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(content); err != nil {
			return nil, err
		}
		body = &text
	}
	request, err := http.NewRequestWithContext(ctx, method, t.url+path, body)
	if err != nil {
		return nil, err
	}
	maps.Copy(request.Header, header)
	if t.token != "" {
		request.Header.Set("Authorization", "Bearer "+t.token)
	}
	request.Header.Set("Content-Type", "application/json")
	response, err := t.http.Do(request)
	if err != nil {
		return nil, t.unreachable(err)
	}
	if response.StatusCode < http.StatusMultipleChoices {
		return response, nil
	}
	return nil, t.refusal(response)
}

// maxRefusalBytes fits all the conflicts of a merge.
const maxRefusalBytes = 128 << 20

func (t *transport) refusal(response *http.Response) error {
	defer response.Body.Close()
	failure := &api.Error{Status: response.StatusCode}
	if json.NewDecoder(io.LimitReader(response.Body, maxRefusalBytes)).Decode(failure) != nil || failure.Message == "" {
		failure.Code, failure.Message = errdefs.Internal, fmt.Sprintf("%s answered %s: is it a forkd daemon?", t.url, response.Status)
		if response.StatusCode == http.StatusBadRequest && strings.HasPrefix(t.url, "http:") {
			failure.Message += " If it has TLS, its URL starts with https://"
		}
	}
	return failure
}

func (t *transport) unreachable(err error) error {
	if failure, ok := errors.AsType[*url.Error](err); ok {
		err = failure.Err
	}
	if errors.As(err, new(*tls.CertificateVerificationError)) {
		return errdefs.Invalid.Errorf("the daemon at %s is not trusted (FORKD_CA_CERT names a PEM file to trust): %w", t.url, err)
	}
	return errdefs.Unavailable.Errorf("the daemon at %s does not answer: %w", t.url, lostReply{err})
}

func call[Reply any](ctx context.Context, t *transport, method, path string, request any) (Reply, error) {
	return exchange[Reply](ctx, t, method, path, nil, request)
}

func exchange[Reply any](ctx context.Context, t *transport, method, path string, header http.Header, request any) (reply Reply, err error) {
	response, err := t.send(ctx, method, path, header, request)
	if err != nil {
		return reply, err
	}
	defer response.Body.Close()
	text, err := io.ReadAll(response.Body)
	if err != nil {
		err = lostReply{err}
	} else if err = json.Unmarshal(text, &reply); err == nil {
		return reply, nil
	}
	return reply, fmt.Errorf("reading the reply of %s: %w", t.url, err)
}

// do is call for a route that has no reply.
func (t *transport) do(ctx context.Context, method, path string, request any) error {
	response, err := t.send(ctx, method, path, nil, request)
	if err == nil {
		response.Body.Close()
	}
	return err
}

// open streams a reply's body. Close it.
func (t *transport) open(ctx context.Context, path string) (io.ReadCloser, error) {
	response, err := t.send(ctx, http.MethodGet, path, nil, nil)
	if err != nil {
		return nil, err
	}
	return response.Body, nil
}
