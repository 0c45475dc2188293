package intercept

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEchoesAreHidden(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, r *http.Request) {
		sent := r.Header.Get("Authorization")
		w.Header().Set("Link", sent)
		w.WriteHeader(http.StatusEarlyHints)
		w.Header().Set("Location", "/?key="+url.QueryEscape(value))
		w.Header().Set("Trailer", "X-Last")
		w.WriteHeader(http.StatusFound)
		fmt.Fprint(w, r.Header.Get("Accept-Encoding"), " ", sent[:12])
		_ = http.NewResponseController(w).Flush()
		fmt.Fprint(w, sent[12:])
		w.Header().Set("X-Last", sent)
	})
	basic := r.request("GET", "https://api.test/", nil)
	basic.SetBasicAuth("git", placeholder)
	for _, request := range []*http.Request{r.request("GET", "https://api.test/", nil), basic} {
		var hint string
		reply := r.do(request.WithContext(httptrace.WithClientTrace(t.Context(), &httptrace.ClientTrace{
			Got1xxResponse: func(_ int, header textproto.MIMEHeader) error {
				hint = header.Get("Link")
				return nil
			},
		})))
		sent := strings.TrimRight(request.Header.Get("Authorization"), "=")
		for _, echo := range []string{hint, reply.Header.Get("Link"), reply.Trailer.Get("X-Last")} {
			assert.Equal(t, sent, strings.TrimRight(echo, "="))
		}
		assert.Equal(t, "/?key="+placeholder, reply.Header.Get("Location"))
		assert.Regexp(t, `^identity (Bearer|Basic) \*+=*$`, reply.body)
	}
}

func TestAMalformedReplyIsNotQuoted(t *testing.T) {
	r := rigFor(t, func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		fmt.Fprint(conn, value, "\r\n\r\n")
		conn.Close()
	})
	reply := r.do(r.request("GET", "https://api.test/", nil))
	assert.Equal(t, http.StatusBadGateway, reply.StatusCode)
	assert.NotContains(t, reply.body, value)
}

func TestADocumentIsMaskedHoweverItIsCut(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	swap := newSwap([]secret{{placeholder: placeholder, value: value}, {placeholder: otherPlaceholder, value: otherValue}})
	mask := strings.NewReplacer(value, strings.Repeat("*", len(value)), otherValue, strings.Repeat("*", len(otherValue)))
	parts := []string{value, otherValue, value[:9], value[9:], "\n", "x", strings.Repeat("y", maskChunk-5)}
	for range 200 {
		text := ""
		for range random.IntN(12) {
			text += parts[random.IntN(len(parts))]
		}
		var pieces []io.Reader
		for rest := text; rest != ""; {
			n := min(1+random.IntN(1<<random.IntN(17)), len(rest))
			pieces, rest = append(pieces, strings.NewReader(rest[:n])), rest[n:]
		}
		got, err := io.ReadAll(swap.hideInBody(&http.Response{Body: io.NopCloser(io.MultiReader(pieces...)), ContentLength: int64(len(text))}))
		require.NoError(t, err)
		require.Equal(t, mask.Replace(text), string(got))
	}
}
