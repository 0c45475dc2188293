package image

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/errdefs"
)

// Where the host keeps things. Tests point these at stand-ins.
var (
	debianKeyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
	subIDFiles    = []string{"/etc/subuid", "/etc/subgid"}
	mountTable    = "/proc/self/mounts"
)

// FindFormatter returns the path of mkfs.ext4.
func FindFormatter() (string, error) {
	path, err := host.FindProgram("", "mkfs.ext4")
	if err != nil {
		return "", errdefs.Unsupported.Errorf("%w: run `%s`", err, host.InstallCommand("e2fsprogs"))
	}
	return path, nil
}

// toolEnvironment keeps the caller's locale, Python settings and the like from
// shaping what a tool makes.
func toolEnvironment(extra ...string) []string {
	// The usual directories come first: package scripts inherit this in the chroot.
	dirs := slices.Concat(host.UsualDirs, filepath.SplitList(os.Getenv("PATH")))
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return !filepath.IsAbs(dir) })
	env := []string{"PATH=" + strings.Join(dirs, ":"), "LC_ALL=C.UTF-8"}
	for _, name := range []string{"http_proxy", "https_proxy", "no_proxy"} {
		// apt reads only the lower-case names.
		if value := cmp.Or(os.Getenv(name), os.Getenv(strings.ToUpper(name))); value != "" {
			env = append(env, name+"="+value)
		}
	}
	return append(env, extra...)
}

// CheckBuildTools reports whether this user can build the kernel and the image.
// Its error names all that is missing.
func CheckBuildTools() error {
	_, err := findBuilder(os.Geteuid())
	return err
}

// builder is a way to run mmdebstrap that works for the present user.
type builder struct {
	mode string
	// privateMounts starts mmdebstrap in a mount namespace that shares nothing
	// with the host's. Without root, its own user namespace has that effect.
	privateMounts bool
}

func findBuilder(uid int) (builder, error) {
	b, own := builder{mode: "unshare"}, hasOwnTools()
	var steps []string
	if uid != 0 {
		steps = userNamespaceNeeds(uid)
	}
	switch {
	case !own:
		if b.mode = "root"; len(steps) == 0 {
			steps = probeNamespaces(asRoot("mount --rbind /dev /dev"), "run it with sudo, or on Debian or Ubuntu run `sudo apt-get install mmdebstrap debian-archive-keyring`")
		}
	case uid == 0:
		// Root in a container may be unable to mount; mmdebstrap then does without.
		if b.privateMounts = canUnshareMounts(); !b.privateMounts {
			b.mode = "root"
		}
	default:
		if len(steps) == 0 {
			// Ask mmdebstrap itself: AppArmor may grant it namespaces that forkd is denied.
			steps = probeNamespaces(toolbox{}.command(nil, "mmdebstrap", "--unshare-helper", "true"), "run `sudo apt-get install fakechroot fakeroot`")
		}
		if len(steps) > 0 && hasTools("fakechroot", "fakeroot") {
			b.mode, steps = "fakechroot", nil
		}
	}
	if len(steps) > 0 {
		return builder{}, errdefs.Unsupported.Errorf("this host cannot build guest images yet: %s", strings.Join(steps, ", and "))
	}
	return b, nil
}

func probeNamespaces(probe *exec.Cmd, otherwise string) (steps []string) {
	if output, err := probe.CombinedOutput(); err != nil {
		cause, _, _ := strings.Cut(strings.TrimSpace(string(output)), "\n")
		return []string{fmt.Sprintf("allow user and mount namespaces (%s), or %s", cmp.Or(cause, err.Error()), otherwise)}
	}
	return nil
}

// userNamespaceNeeds lists what a plain user lacks for a build in a user namespace.
func userNamespaceNeeds(uid int) (steps []string) {
	if !hasTools("newuidmap", "newgidmap") {
		steps = append(steps, fmt.Sprintf("run `%s`", host.InstallCommand("uidmap")))
	}
	if slices.ContainsFunc(subIDFiles, func(file string) bool { first, _ := subordinateIDs(file, uid); return first == "" }) {
		steps = append(steps, fmt.Sprintf("give %[1]s a free range in /etc/subuid and /etc/subgid, as in "+
			"`sudo usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 %[1]s`", userName(uid)))
	}
	return steps
}

func hasTools(names ...string) bool {
	for _, name := range names {
		if _, err := host.FindProgram("", name); err != nil {
			return false
		}
	}
	return true
}

func canUnshareMounts() bool {
	probe := exec.Command("/bin/sh", "-c", ":")
	probe.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
	return probe.Run() == nil
}
