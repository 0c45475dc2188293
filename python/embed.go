// Package python gives the guest's agent the one module that it shares with the Python client.
package python

import _ "embed"

// Values encodes and decodes what a guest's interpreter returns as data.
//
//go:embed forkd/_values.py
var Values []byte
