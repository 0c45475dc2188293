package intercept

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"strings"
)

// maxRevealedBytes bounds the values in one request, which could repeat a placeholder.
const maxRevealedBytes = 64 << 10

var errTooLarge = fmt.Errorf("the secrets in this request's headers are over the limit of %d bytes", maxRevealedBytes)

// swap turns placeholders into values in one request, and values back in its reply.
type swap struct {
	secrets   []secret
	disguises []disguise
	revealed  int
}

func newSwap(secrets []secret) *swap {
	s := &swap{secrets: secrets}
	for _, secret := range secrets {
		s.disguises = append(s.disguises, secret.disguises...)
	}
	s.disguises = longestFirst(s.disguises)
	return s
}

// reveal returns a copy of a request's header with the values in it.
func (s *swap) reveal(header http.Header) (http.Header, error) {
	header = header.Clone()
	for _, secret := range s.secrets {
		if secret.header != "" {
			header.Set(secret.header, secret.placeholder)
		}
	}
	for _, values := range header {
		for i, value := range values {
			values[i] = s.revealIn(value)
		}
	}
	if values := header["Authorization"]; len(values) > 0 {
		values[0] = s.revealInBasic(values[0])
	}
	if s.revealed > maxRevealedBytes {
		return nil, errTooLarge
	}
	keepReadable(header)
	if s.revealed > 0 { // a compressed reply would have to be decoded
		header.Set("Accept-Encoding", "identity")
	}
	return header, nil
}

func (s *swap) revealIn(text string) string {
	var pairs []string
	for _, secret := range s.secrets {
		if count := strings.Count(text, secret.placeholder); count > 0 {
			s.revealed += count * len(secret.value)
			pairs = append(pairs, secret.placeholder, secret.value)
		}
	}
	if pairs == nil || s.revealed > maxRevealedBytes {
		return text
	}
	return strings.NewReplacer(pairs...).Replace(text)
}

func (s *swap) revealInBasic(text string) string {
	scheme, encoded, _ := strings.Cut(text, " ")
	encoded = strings.TrimSpace(encoded)
	credentials, err := base64.StdEncoding.DecodeString(encoded)
	if err != nil || !strings.EqualFold(scheme, "Basic") {
		return text
	}
	revealed := s.revealIn(string(credentials))
	if revealed == string(credentials) {
		return text
	}
	revealed = base64.StdEncoding.EncodeToString([]byte(revealed))
	s.disguises = longestFirst(append(s.disguises, disguise{hidden: strings.TrimRight(revealed, "="), shown: strings.TrimRight(encoded, "=")}))
	return scheme + " " + revealed
}
