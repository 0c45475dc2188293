package rest

import (
	"time"

	"github.com/forkd/forkd/bridge/internal/codec"
)

func valueOr[T any](given *T, fallback T) T {
	if given == nil {
		return fallback
	}
	return *given
}

// nullIfZero is for fields that are null when unset.
func nullIfZero[T comparable](value T) *T {
	var zero T
	if value == zero {
		return nil
	}
	return &value
}

// encodeAll never gives null for an empty list.
func encodeAll[From, To any](items []From, encode func(From) To) []To {
	encoded := make([]To, len(items))
	for i, item := range items {
		encoded[i] = encode(item)
	}
	return encoded
}

func optionalDuration(seconds *float64) *time.Duration {
	if seconds == nil {
		return nil
	}
	return new(codec.Duration(*seconds))
}

// unixSeconds is 0 for the zero time.
func unixSeconds(at time.Time) float64 {
	if at.IsZero() {
		return 0
	}
	return float64(at.UnixMilli()) / 1000
}

// each is encodeAll for a handler that takes an encoder.
func each[From, To any](encode func(From) To) func([]From) []To {
	return func(items []From) []To { return encodeAll(items, encode) }
}
