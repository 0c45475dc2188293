package image

import (
	"os"
	"path/filepath"

	"github.com/forkd/forkd/core/errdefs"
)

// FindAgent returns the configured path of forkd-agent, or by default the one beside this program.
func FindAgent(configured string) (string, error) {
	path := configured
	if path == "" {
		self, err := os.Executable()
		if err != nil {
			return "", err
		}
		path = filepath.Join(filepath.Dir(self), "forkd-agent")
	}
	if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
		return "", errdefs.Unsupported.Errorf("the guest agent %s is missing: keep forkd-agent beside forkd, or name it with the key \"agent\"", path)
	}
	return path, nil
}
