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

var rootAccount = account{name: "root", home: "/root"}

// findAccount resolves "USER[:GROUP]", each a name or a number. A number need not be listed in /etc/passwd.
func findAccount(spec string) (account, error) {
	if spec == "" {
		return rootAccount, nil
	}
	name, group, hasGroup := strings.Cut(spec, ":")
	entry, err := user.Lookup(name)
	if _, isNumber := parseID(name); err != nil && isNumber {
		if entry, err = user.LookupId(name); err != nil {
			entry, err = &user.User{Uid: name, Gid: name, Username: name, HomeDir: "/"}, nil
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
	}
	return account{name: entry.Username, home: entry.HomeDir, credential: credential}, nil
}

func parseID(text string) (uint32, bool) {
	id, err := strconv.ParseUint(text, 10, 32)
	return uint32(id), err == nil
}

// environment adds what a login would have set, where env is silent.
func (a account) environment(env []string) []string {
	env = slices.Clone(env)
	for _, pair := range [][2]string{{"PATH", wire.DefaultPath}, {"HOME", a.home}, {"USER", a.name}, {"LOGNAME", a.name}} {
		if _, set := lookupEnv(env, pair[0]); !set {
			env = append(env, pair[0]+"="+pair[1])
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
