package image

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"

	"github.com/forkd/forkd/core/errdefs"
)

// knownSuites has a release of each system that every mmdebstrap knows.
var knownSuites = map[string]string{"debian": debianSuite, "ubuntu": "jammy"}

var firstSource = regexp.MustCompile(`(?m)^deb (?:\[.*?\] )?(https?://\S+)`)

// defaultArchive asks mmdebstrap where a system's packages are, by having it start an empty one. That needs no network.
func (t toolbox) defaultArchive(systemID string) (string, error) {
	outside, inside := t.scratch()
	// An older one fails for want of packages, once it has written the list.
	output, err := t.command(nil, "mmdebstrap", "--quiet", "--mode=chrootless", "--variant=extract", "--format=directory", "--architectures=amd64",
		"--skip=check/chrootless", "--skip=update", "--skip=cleanup", knownSuites[systemID], inside+"/empty").CombinedOutput()
	sources, _ := os.ReadFile(filepath.Join(outside, "empty/etc/apt/sources.list"))
	if found := firstSource.FindSubmatch(sources); found != nil {
		return string(found[1]), nil
	}
	return "", errdefs.Unavailable.Errorf("mmdebstrap names no archive for %s: %s: %.500s", systemID, fmt.Sprint(err), output)
}
