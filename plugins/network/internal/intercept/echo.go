package intercept

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"encoding/hex"
	"encoding/json"
	"html"
	"net/url"
	"regexp"
	"slices"
	"strings"
)

// Shorter values occur by chance, so hiding them would damage replies.
const minHiddenInHeader, minHiddenInBody = 4, 8

// disguise pairs a text that the guest must not see with what it knows in its place.
type disguise struct {
	hidden, shown string
	// encoded marks base64 and hex, whose first characters end many a harmless chunk.
	encoded bool
}

var percentEscape = regexp.MustCompile(`%[0-9A-F]{2}`)

// disguisesOf lists the forms in which servers commonly echo a secret.
func disguisesOf(s secret) (all []disguise) {
	for _, part := range partsOf(s) {
		for _, form := range escapedForms(part) {
			all = append(all, disguise{hidden: form, shown: s.placeholder})
		}
		for _, form := range encodedForms(part) {
			all = append(all, disguise{hidden: form, shown: s.placeholder, encoded: true})
		}
	}
	return longestFirst(all)
}

// longestFirst also drops repeats. The order matters, since one value may hold another.
func longestFirst(all []disguise) []disguise {
	slices.SortStableFunc(all, func(a, b disguise) int {
		return cmp.Or(cmp.Compare(len(b.hidden), len(a.hidden)), cmp.Compare(a.hidden, b.hidden))
	})
	return slices.CompactFunc(all, func(a, b disguise) bool { return a.hidden == b.hidden })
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

// escapedForms are a text as it is, and as URLs, JSON and HTML have it.
func escapedForms(text string) []string {
	forms := []string{text, html.EscapeString(text), strings.NewReplacer("&#34;", "&quot;", "&#39;", "&#x27;").Replace(html.EscapeString(text))}
	query := url.QueryEscape(text)
	component := strings.ReplaceAll(query, "+", "%20")
	for _, form := range []string{query, component, strings.ReplaceAll(component, "%2F", "/"), url.PathEscape(text)} {
		forms = append(forms, form, percentEscape.ReplaceAllStringFunc(form, strings.ToLower))
	}
	for _, escapeHTML := range []bool{false, true} {
		var quoted bytes.Buffer
		encoder := json.NewEncoder(&quoted)
		encoder.SetEscapeHTML(escapeHTML)
		_ = encoder.Encode(text)
		form := strings.TrimSuffix(quoted.String()[1:], "\"\n")
		forms = append(forms, form, strings.ReplaceAll(form, "/", `\/`))
	}
	return forms
}

// encodedForms are a text in hex, and in base64 wherever it stands in what was encoded.
func encodedForms(text string) []string {
	if len(text) < minHiddenInBody {
		return nil
	}
	digits := hex.EncodeToString([]byte(text))
	forms := []string{digits, strings.ToUpper(digits)}
	for _, encoding := range []*base64.Encoding{base64.RawStdEncoding, base64.RawURLEncoding} {
		for before := range 3 {
			// Without the characters at either end that depend on its neighbours.
			form := encoding.EncodeToString(append(make([]byte, before), text...))
			forms = append(forms, form[(8*before+5)/6:8*(before+len(text))/6])
		}
	}
	return forms
}
