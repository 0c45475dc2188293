package config

import (
	"fmt"
	"math"

	"github.com/forkd/forkd/core/config/document"
)

func countBetween(text string, least, most int) (int, error) {
	count, err := document.Count(text, least)
	if err != nil || count > most {
		return 0, fmt.Errorf("want a whole number from %d to %d", least, most)
	}
	return count, nil
}

// parseFirstID keeps clear of the system's ids, and of those that some programs take for negative.
func parseFirstID(text string) (uint32, error) {
	id, err := countBetween(text, 1000, math.MaxInt32-JailIDs)
	return uint32(id), err
}

// parseThreads leaves room for a VMM's CPUs and its workers for disks, and stays within what a cgroup takes.
func parseThreads(text string) (int, error) { return countBetween(text, 128, 1<<22) }
