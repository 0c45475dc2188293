package api

import "encoding/hex"

// E2BKeyPrefix begins a token in the form that E2B's SDKs accept.
const E2BKeyPrefix = "e2b_"

// E2BKey returns the E2B_API_KEY that stands for a token.
func E2BKey(token string) string { return E2BKeyPrefix + hex.EncodeToString([]byte(token)) }
