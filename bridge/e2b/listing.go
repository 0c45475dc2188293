package e2b

import (
	"cmp"
	"encoding/hex"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/sandbox"
)

const maxPage = 100

// place is where an item stands in a list that is ordered by time. A page begins after one, so it skips and repeats nothing.
func place(at time.Time, name string) string { return at.UTC().Format("20060102150405.000000") + name }

// page sorts the items, by default the newest first, and answers with those that the query asks for.
func page[Item, Out any](w http.ResponseWriter, query url.Values, items []Item, placeOf func(Item) string, encode func(Item) Out) (reply, error) {
	limit, limitErr := strconv.Atoi(cmp.Or(query.Get("limit"), strconv.Itoa(maxPage)))
	after, tokenErr := hex.DecodeString(query.Get("nextToken"))
	direction, known := map[string]int{"": -1, "desc": -1, "asc": 1}[query.Get("order")]
	if limitErr != nil || limit < 1 || limit > maxPage || tokenErr != nil || !known {
		return reply{}, errdefs.Invalid.Errorf("limit must be from 1 to %d, order asc or desc, and nextToken that of an earlier page", maxPage)
	}
	items = slices.DeleteFunc(items, func(item Item) bool {
		return len(after) > 0 && direction*cmp.Compare(placeOf(item), string(after)) <= 0
	})
	slices.SortFunc(items, func(a, b Item) int { return direction * cmp.Compare(placeOf(a), placeOf(b)) })
	if len(items) > limit {
		items = items[:limit]
		w.Header().Set("X-Next-Token", hex.EncodeToString([]byte(placeOf(items[limit-1]))))
	}
	encoded := []Out{}
	for _, item := range items {
		encoded = append(encoded, encode(item))
	}
	return reply{http.StatusOK, encoded}, nil
}

func (p *controlPlane) list(w http.ResponseWriter, r *http.Request, _ none) (reply, error) {
	query := r.URL.Query()
	labels, err := parseMetadata(query.Get("metadata"))
	if err != nil {
		return reply{}, errdefs.Invalid.Errorf("metadata: %.200s", err)
	}
	since, err := time.Parse(time.RFC3339, cmp.Or(query.Get("startedAfter"), "1970-01-01T00:00:00Z"))
	if err != nil {
		return reply{}, errdefs.Invalid.Errorf("startedAfter: %.200s", err)
	}
	states := strings.Split(cmp.Or(strings.Join(query["state"], ","), "running,paused"), ",")
	if slices.ContainsFunc(states, func(state string) bool { return state != "running" && state != "paused" }) {
		return reply{}, errdefs.Invalid.Errorf("state must be running, paused or both")
	} else if r.URL.Path == "/sandboxes" {
		states = []string{"running"}
	}
	template := tagOf(query.Get("template"))
	found := slices.DeleteFunc(p.Engine.Sandboxes.List(r.Context(), sandbox.Query{Labels: labels}), func(s sandbox.Status) bool {
		return !slices.Contains(states, string(s.State)) || startOf(s.Record).Before(since) || (template != "" && s.SnapshotTag != template)
	})
	placeOf := func(s sandbox.Status) string { return place(s.CreatedAt, s.ID) }
	return page(w, query, found, placeOf, func(s sandbox.Status) listed { return p.listed(s.Record) })
}

// parseMetadata undoes the two further encodings that the SDKs give each key and value.
func parseMetadata(text string) (map[string]string, error) {
	pairs, err := url.ParseQuery(text)
	labels := map[string]string{}
	for key := range pairs {
		name, nameErr := url.PathUnescape(key)
		value, valueErr := url.PathUnescape(pairs.Get(key))
		labels[name], err = value, cmp.Or(err, nameErr, valueErr)
	}
	return labels, err
}
