package image

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"

	"github.com/forkd/forkd/core/errdefs"
)

// knownSuites has a release of each system that every mmdebstrap knows.
var knownSuites = map[string]string{"debian": debianSuite, "ubuntu": "jammy"}

var firstSource = regexp.MustCompile(`(?m)^deb (?:\[.*?\] )?(https?://\S+)`)

// defaultArchive asks mmdebstrap where a system's packages are, by having it start an empty one in scratch. That needs no network.
func defaultArchive(ctx context.Context, systemID, scratch string) (string, error) {
	program, err := needTool("mmdebstrap", "mmdebstrap")
	if err != nil {
		return "", err
	}
	cmd := exec.CommandContext(ctx, program, "--quiet", "--mode=chrootless", "--variant=extract", "--format=directory", "--architectures=amd64",
		"--skip=check/chrootless", "--skip=update", "--skip=cleanup", knownSuites[systemID], scratch)
	cmd.Env, cmd.Dir = toolEnvironment(), "/"
	// An older one fails for want of packages, once it has written the list.
	output, err := cmd.CombinedOutput()
	sources, _ := os.ReadFile(filepath.Join(scratch, "etc/apt/sources.list"))
	if found := firstSource.FindSubmatch(sources); found != nil {
		return string(found[1]), nil
	}
	return "", errdefs.Unavailable.Errorf("mmdebstrap names no archive for %s: %s: %.500s", systemID, fmt.Sprint(err), output)
}
