package intercept

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net/http"
	"net/url"
	"slices"
	"strings"
)

const (
	// maxRevealedBytes bounds the values in one request, which could repeat a placeholder.
	maxRevealedBytes = 64 << 10
	// Shorter values occur by chance, so hiding them would damage replies.
	minHiddenInHeader, minHiddenInBody = 4, 8
)

var errTooLarge = fmt.Errorf("the secrets in this request's headers are over the limit of %d bytes", maxRevealedBytes)

// disguise pairs a text that the guest must not see with what it knows in its place.
type disguise struct{ hidden, shown string }

// swap turns placeholders into values in one request, and values back in its reply.
type swap struct {
	secrets   []secret
	disguises []disguise
	revealed  int
}

func newSwap(secrets []secret) *swap {
	s := &swap{secrets: secrets}
	for _, secret := range secrets {
		for _, part := range partsOf(secret) {
			for _, form := range []string{part, url.QueryEscape(part), url.PathEscape(part)} {
				s.addDisguise(disguise{form, secret.placeholder})
			}
		}
	}
	return s
}

// partsOf returns what a server may echo. Of a whole header such as "Bearer KEY", that is also the key alone.
func partsOf(s secret) []string {
	parts := []string{s.value}
	if scheme, credential, _ := strings.Cut(s.value, " "); s.header != "" && len(credential) >= minHiddenInBody {
		parts = append(parts, strings.TrimSpace(credential))
		if decoded, err := base64.StdEncoding.DecodeString(parts[1]); err == nil && strings.EqualFold(scheme, "Basic") {
			user, password, _ := strings.Cut(string(decoded), ":")
			parts = append(parts, cmp.Or(password, user))
		}
	}
	return parts
}

// addDisguise keeps the longest first, since one value may hold another.
func (s *swap) addDisguise(d disguise) {
	if !slices.Contains(s.disguises, d) {
		s.disguises = append(s.disguises, d)
		slices.SortStableFunc(s.disguises, func(a, b disguise) int { return cmp.Compare(len(b.hidden), len(a.hidden)) })
	}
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
	if s.revealed > 0 { // an echo could not be found in a compressed reply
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
	s.addDisguise(disguise{strings.TrimRight(revealed, "="), strings.TrimRight(encoded, "=")})
	return scheme + " " + revealed
}

// hideInHeader changes a reply's header in place.
func (s *swap) hideInHeader(header http.Header) {
	var pairs []string
	for _, d := range s.disguises {
		if len(d.hidden) >= minHiddenInHeader {
			pairs = append(pairs, d.hidden, d.shown)
		}
	}
	hide := strings.NewReplacer(pairs...)
	for name, values := range header {
		if name == "Content-Length" {
			continue
		}
		for i, value := range values {
			values[i] = hide.Replace(value)
		}
	}
}
