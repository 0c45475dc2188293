package config

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func checkParser[T any](t *testing.T, parse func(string) (T, error), accepted map[string]T, refused ...string) {
	t.Helper()
	for text, want := range accepted {
		got, err := parse(text)
		if assert.NoError(t, err, text) {
			assert.Equal(t, want, got, text)
		}
	}
	for _, text := range refused {
		_, err := parse(text)
		assert.Error(t, err, text)
	}
}

func TestSizes(t *testing.T) {
	checkParser(t, sizeFrom(1), map[string]int64{
		"16M": 16 << 20, "16MB": 16 << 20, "16 mib": 16 << 20, "2GiB": 2 << 30, "1.5k": 1536,
		"512B": 512, "16_777_216": 16 << 20, "0.5G": 1 << 29, "1e6": 1e6, "0100": 100,
	}, "0", "-1", "M", "1.5", "1,5G", "1,500MB", "1.500MB", "16Mbit", "9999999T", "NaN", "1e999", "16,777,216", "0x1b", "1.5B")
	checkParser(t, sizeFrom(0), map[string]int64{"0": 0, "0MiB": 0}, "-1", "0x-1")
}

func TestCounts(t *testing.T) {
	checkParser(t, countFrom(1), map[string]int{"1000": 1000, "1_000": 1000, "1000.0": 1000, "+7": 7},
		"0", "-1", "1.5", "1.000", "1,000", "NaN", "1k", "3000000000", "many")
}

func TestListenAddresses(t *testing.T) {
	checkParser(t, parseListen, map[string]string{
		"9000": "127.0.0.1:9000", "0": "127.0.0.1:0", ":9000": ":9000", "[::1]:80": "[::1]:80",
		"localhost:80": "localhost:80", "http://127.0.0.1:9000/": "127.0.0.1:9000",
	}, "65536", "-1", "localhost", "127.0.0.1", "127.0.1:80", "::1:80", "https://localhost:443", "a b:80", "localhost:")
}

func TestWords(t *testing.T) {
	checkParser(t, parseSwitch, map[string]*bool{"Yes": new(true), "1": new(true), "off": new(false), "FALSE": new(false)}, "maybe", "2")
	checkParser(t, parseName, map[string]string{"QEMU": "qemu", "my-vmm_2": "my-vmm_2"}, "-x", "../x", "a b")
	checkParser(t, parseLogLevel, map[string]string{"WARNING": "warn", "debug": "debug"}, "trace")
	checkParser(t, parseURL, map[string]string{"http://mirror.example/debian/": "http://mirror.example/debian"},
		"mirror.example", "ftp://mirror.example", "http://mirror.example/a b")
}

func TestPaths(t *testing.T) {
	isolate(t)
	checkParser(t, parsePath, map[string]string{"~": "/home/ada", "/a/../b/": "/b", "/cost$": "/cost$"},
		"$HOME/forkd", "/srv/${USER}", `C:\forkd`, "/a\nb", "~no-such-user/x")
}
