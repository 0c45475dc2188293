// Package ident makes the random ids of sandboxes, instances and snapshots.
package ident

import (
	"crypto/rand"
	"encoding/hex"
)

// New returns prefix, a hyphen and 16 random hex digits.
func New(prefix string) string {
	var random [8]byte
	rand.Read(random[:])
	return prefix + "-" + hex.EncodeToString(random[:])
}
