package mcp

import (
	"fmt"
	"strings"
)

// What one reply may take of a model's context.
const (
	maxText  = 16 << 10
	maxItems = 200
	// Pictures are counted in base64.
	maxImages, maxImageBytes = 4, 1 << 20
)

// clip keeps the start and the end, where the command and its error usually are.
func clip(text string, limit int) string {
	if len(text) <= limit {
		return text
	}
	head, tail := text[:limit/4], text[len(text)-limit*3/4:]
	return strings.ToValidUTF8(fmt.Sprintf("%s\n[… %d bytes left out …]\n%s", head, len(text)-len(head)-len(tail), tail), "")
}

// clipAll shortens the texts that are there, and reports whether any was too long.
func clipAll(texts ...*string) (clipped bool) {
	for _, text := range texts {
		if text != nil && len(*text) > maxText {
			*text, clipped = clip(*text, maxText), true
		}
	}
	return clipped
}

// lastItems ends a list that is too long with a note that says so.
func lastItems[Item, Short any](items []Item, shorten func(Item) Short) []any {
	skipped, listed := max(0, len(items)-maxItems), []any{}
	for _, item := range items[skipped:] {
		listed = append(listed, shorten(item))
	}
	if skipped > 0 {
		listed = append(listed, map[string]string{"note": fmt.Sprintf("%d earlier entries are left out", skipped)})
	}
	return listed
}
