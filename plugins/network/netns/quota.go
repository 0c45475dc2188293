package netns

import (
	"bytes"
	"errors"
	"os"
	"strconv"
)

// share is the part of the host's connection table that one guest may fill: one in so many entries.
const share = 8

const flowCount = "/proc/sys/net/netfilter/nf_conntrack_count"

// tracksAny reports whether the calling thread's namespace may have a flow. The file is absent until the module is loaded.
func tracksAny() bool {
	count, err := os.ReadFile(flowCount)
	return string(count) != "0\n" && !errors.Is(err, os.ErrNotExist)
}

// quota keeps a guest from filling that table, in which each of its flows has an entry as it has in its slot's.
type quota struct {
	// count belongs to the namespace in which it was opened.
	count *os.File
	limit int
}

func openQuota() (*quota, error) {
	size, err := os.Open("/proc/sys/net/netfilter/nf_conntrack_max")
	if err != nil {
		return nil, err
	}
	defer size.Close()
	count, err := os.Open(flowCount)
	return &quota{count: count, limit: numberIn(size) / share}, err
}

// spent is never true on a host whose table has no limit.
func (q *quota) spent() bool { return q.limit > 0 && numberIn(q.count) > q.limit }

func numberIn(file *os.File) int {
	var text [32]byte
	size, _ := file.ReadAt(text[:], 0)
	number, _ := strconv.Atoi(string(bytes.TrimSpace(text[:size])))
	return number
}
