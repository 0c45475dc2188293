package image

import (
	"bytes"
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"slices"
	"strconv"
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

// needTool's error says how to install the program.
func needTool(name, debianPackage string) (string, error) {
	path, err := host.FindProgram("", name)
	if err != nil {
		return "", errdefs.Unsupported.Errorf("%w: as root, run `apt-get install %s`", err, debianPackage)
	}
	return path, nil
}

// FindFormatter returns the path of mkfs.ext4.
func FindFormatter() (string, error) { return needTool("mkfs.ext4", "e2fsprogs") }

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
	program string
	mode    string
	// privateMounts starts mmdebstrap in a mount namespace that shares nothing
	// with the host's. Without root, its own user namespace has that effect.
	privateMounts bool
}

func findBuilder(uid int) (builder, error) {
	var packages, steps []string
	program, err := host.FindProgram("", "mmdebstrap")
	if err != nil {
		packages = append(packages, "mmdebstrap")
	}
	if _, err := os.Stat(debianKeyring); err != nil {
		packages = append(packages, "debian-archive-keyring")
	}
	b := builder{program: program, mode: "unshare"}
	if uid == 0 {
		// Root in a container may be unable to mount; mmdebstrap then does without.
		if b.privateMounts = canUnshareMounts(); !b.privateMounts {
			b.mode = "root"
		}
	} else if morePackages, moreSteps := userNamespaceNeeds(program, uid); len(morePackages)+len(moreSteps) > 0 {
		if hasTools("fakechroot", "fakeroot") {
			b.mode = "fakechroot"
		} else {
			packages, steps = append(packages, morePackages...), moreSteps
		}
	}
	if len(packages) > 0 {
		steps = slices.Insert(steps, 0, fmt.Sprintf("run `apt-get install %s`", strings.Join(packages, " ")))
	}
	if len(steps) > 0 {
		return builder{}, errdefs.Unsupported.Errorf("this host cannot build guest images yet; as root, %s", strings.Join(steps, ", and "))
	}
	return b, nil
}

// userNamespaceNeeds lists what stands between a plain user and a build in a user namespace.
func userNamespaceNeeds(mmdebstrap string, uid int) (packages, steps []string) {
	if !hasTools("newuidmap", "newgidmap") {
		packages = append(packages, "uidmap")
	}
	name := strconv.Itoa(uid)
	if account, err := user.LookupId(name); err == nil {
		name = account.Username
	}
	if slices.ContainsFunc(subIDFiles, func(file string) bool { return !grantsIDs(file, name, uid) }) {
		steps = append(steps, fmt.Sprintf("give %[1]s a free range in /etc/subuid and /etc/subgid, as in "+
			"`usermod --add-subuids 1000000-1065535 --add-subgids 1000000-1065535 %[1]s`", name))
	}
	if mmdebstrap == "" || len(packages)+len(steps) > 0 {
		return packages, steps
	}
	// Ask mmdebstrap itself: AppArmor may grant it namespaces that forkd is denied.
	probe := exec.Command(mmdebstrap, "--unshare-helper", "true")
	probe.Env, probe.Dir = toolEnvironment(), "/"
	if output, err := probe.CombinedOutput(); err != nil {
		cause, _, _ := bytes.Cut(bytes.TrimSpace(output), []byte("\n"))
		steps = append(steps, fmt.Sprintf("allow unprivileged user namespaces (%s) or run `apt-get install fakechroot fakeroot`", cause))
	}
	return packages, steps
}

func grantsIDs(file, name string, uid int) bool {
	table, err := os.ReadFile(file)
	if err != nil {
		return false
	}
	for line := range strings.Lines(string(table)) {
		if owner, _, _ := strings.Cut(line, ":"); owner == name || owner == strconv.Itoa(uid) {
			return true
		}
	}
	return false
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
