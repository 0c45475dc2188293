package config

import (
	"testing"

	"github.com/forkd/forkd/core/base/testenv"
)

func TestReleasedKeysStay(t *testing.T) {
	var keys []string
	for _, s := range settings {
		keys = append(keys, s.key)
	}
	testenv.RequireReleased(t, "testdata/released.txt", keys)
}
