package host

import (
	"cmp"
	"fmt"
	"os/exec"
	"path/filepath"
)

// UsualDirs are searched after PATH, which may be empty or lack sbin.
var UsualDirs = []string{"/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"}

// FindProgram returns the absolute path of the configured program or, if none
// is configured, of the one called name.
func FindProgram(configured, name string) (string, error) {
	name = cmp.Or(configured, name)
	path, err := exec.LookPath(name)
	if err == nil {
		return filepath.Abs(path)
	}
	if filepath.Base(name) != name {
		return "", fmt.Errorf("%s is not a program that this user can run", name)
	}
	for _, dir := range UsualDirs {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}

// rpmNames has the packages that Fedora and Amazon Linux name otherwise than Debian.
var rpmNames = map[string]string{"uidmap": "shadow-utils"}

// InstallCommand is how a package, by its name in Debian, is installed on this host.
func InstallCommand(name string) string {
	if _, err := FindProgram("", "dnf"); err == nil {
		return "sudo dnf install " + cmp.Or(rpmNames[name], name)
	}
	return "sudo apt-get install " + name
}
