package intercept

import (
	"encoding/base64"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptrace"
	"net/textproto"
	"net/url"
	"strings"
	"testing"
	"testing/iotest"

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
		w.Header().Set("X-Bad-"+strings.ToUpper(fmt.Sprintf("%x", value)), "key")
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
		assert.NotContains(t, fmt.Sprint(reply.Header), "X-Bad")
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

func maskFor(values ...string) *mask {
	var all []disguise
	for _, value := range values {
		all = append(all, disguisesOf(secret{value: value})...)
	}
	return newMask(all)
}

func stars(text string) string { return strings.Repeat("*", len(text)) }

func TestABodyIsMaskedHoweverItIsCut(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 0))
	const spaced = `pass "word" s pass`
	want := strings.NewReplacer(value, stars(value), otherValue, stars(otherValue), spaced, stars(spaced))
	parts := []string{value, otherValue, spaced + ".", value[:9], value[9:], "\n", " ", "x", strings.Repeat("y", maskChunk-5)}
	for round := range 600 {
		text := ""
		for range random.IntN(12) {
			text += parts[random.IntN(len(parts))]
		}
		var cut []io.Reader
		for rest := text; rest != ""; {
			n := min(1+random.IntN(1<<random.IntN(17)), len(rest))
			cut, rest = append(cut, strings.NewReader(rest[:n])), rest[n:]
		}
		got, err := io.ReadAll(maskFor(value, otherValue, spaced).maskBytes(io.MultiReader(cut...), round%2 == 0))
		require.NoError(t, err)
		require.Equal(t, want.Replace(text), string(got))
	}
}

func TestAStreamKeepsOnlyWhatBeginsLikeAValue(t *testing.T) {
	for sent, given := range map[string]string{
		"data":                  "data",
		"data: " + value[:1]:    "data: ",
		"data: " + value[:12]:   "data: ",
		value[:2] + "x":         value[:2] + "x",
		value[:12] + "\n\n":     value[:12] + "\n\n",
		`"` + value[:12] + `"}`: `"` + value[:12] + `"}`,
		value:                   stars(value),
		// A wrong guess at the next byte looks like a right one.
		"data: " + value[:11] + "?": "data: ",
	} {
		m := maskFor(value)
		m.add([]byte(sent))
		assert.Equal(t, given, string(m.givePromptly()), sent)
	}
	got, err := io.ReadAll(maskFor(value).maskBytes(io.MultiReader(strings.NewReader("a "+value[:12]), iotest.ErrReader(io.ErrUnexpectedEOF)), false))
	assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
	assert.Equal(t, "a ", string(got))
}

func TestEncodedEchoesAreHidden(t *testing.T) {
	const key = `k3y/with+"odd"<chars>&???`
	for _, echo := range []string{
		`k3y\/with+\"odd\"<chars>&???`, `k3y/with+\"odd\"\u003cchars\u003e\u0026???`, `k3y/with+&quot;odd&quot;&lt;chars&gt;&amp;???`,
		url.QueryEscape(key), strings.ToLower(url.QueryEscape(key)), fmt.Sprintf("%x", key), fmt.Sprintf("%X", key),
		base64.StdEncoding.EncodeToString([]byte(key)), base64.StdEncoding.EncodeToString([]byte("a" + key + "z")), base64.URLEncoding.EncodeToString([]byte("ab" + key)),
	} {
		got, err := io.ReadAll(maskFor(key).maskBytes(iotest.OneByteReader(strings.NewReader(echo)), false))
		require.NoError(t, err)
		assert.Regexp(t, `^.{0,6}\*{20,}.{0,4}$`, string(got), echo)
	}
}
