package agent

import (
	"fmt"
	"os"
	"os/user"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"github.com/forkd/forkd/core/guest/wire"
)

// account is who a program runs as.
type account struct {
	name, home string
	// credential is nil for root.
	credential *syscall.Credential
}

var (
	rootAccount = account{name: "root", home: "/root"}
	// rootGroups are the agent's own, which root's commands inherit.
	rootGroups = []int{0}
)

// findAccount resolves "USER[:GROUP]", each a name or a number. As in Docker, a number that
// /etc/passwd does not list is in root's group, and a group that is named replaces all the user's.
func findAccount(spec string) (account, error) {
	if spec == "" {
		return rootAccount, nil
	}
	name, group, hasGroup := strings.Cut(spec, ":")
	entry, err := user.Lookup(name)
	if _, isNumber := parseID(name); err != nil && isNumber {
		if entry, err = user.LookupId(name); err != nil {
			entry, err = &user.User{Uid: name, Gid: "0", Username: name, HomeDir: "/"}, nil
		}
	}
	if err != nil {
		return account{}, fmt.Errorf("the guest has no user %q", name)
	}
	credential := &syscall.Credential{}
	credential.Uid, _ = parseID(entry.Uid)
	credential.Gid, _ = parseID(entry.Gid)
	memberships, _ := entry.GroupIds() // none without /etc/group
	for _, membership := range memberships {
		if id, ok := parseID(membership); ok {
			credential.Groups = append(credential.Groups, id)
		}
	}
	if hasGroup {
		if named, err := user.LookupGroup(group); err == nil {
			group = named.Gid
		}
		var ok bool
		if credential.Gid, ok = parseID(group); !ok {
			return account{}, fmt.Errorf("the guest has no group %q", group)
		}
		credential.Groups = []uint32{credential.Gid}
	}
	return account{name: entry.Username, home: entry.HomeDir, credential: credential}, nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}

// environment adds what a login would have set, where env is silent.
func (a account) environment(env []string) []string {
	return withDefaults(env, "PATH="+wire.DefaultPath, "HOME="+a.home, "USER="+a.name, "LOGNAME="+a.name)
}

// withDefaults adds the NAME=value entries whose names env lacks.
func withDefaults(env []string, defaults ...string) []string {
	env = slices.Clone(env)
	for _, entry := range defaults {
		name, _, _ := strings.Cut(entry, "=")
		if _, set := lookupEnv(env, name); !set {
			env = append(env, entry)
		}
	}
	return env
}

// workingDir resolves dir against the home directory, or the root if there is no home.
func (a account) workingDir(dir string) string {
	if strings.HasPrefix(dir, "/") {
		return dir
	}
	if _, err := os.Stat(a.home); err != nil {
		return "/" + dir
	}
	return strings.TrimSuffix(a.home, "/") + "/" + dir
}

// own gives the account its pipes, or it could not open /dev/stdout.
func (a account) own(files ...*os.File) {
	if a.credential != nil {
		for _, file := range files {
			_ = file.Chown(int(a.credential.Uid), int(a.credential.Gid))
		}
	}
}
