package build

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

// maxGuestFile bounds a file that a build reads from its guest.
const maxGuestFile = 32 << 20

type account struct{ uid, gid int }

var errNoAccount = errdefs.Invalid.Errorf("the guest has no such user or group")

// findAccount resolves USER[:GROUP], each a name or a number, as the agent does for a command.
func findAccount(ctx context.Context, g *guest.Client, spec string) (found account, err error) {
	user, group, hasGroup := strings.Cut(spec, ":")
	ids, err := findIDs(ctx, g, "/etc/passwd", user)
	if err == nil {
		found = account{ids[0], ids[1]}
	}
	if err == nil && hasGroup {
		ids, err = findIDs(ctx, g, "/etc/group", group)
		found.gid = ids[0]
	}
	if err != nil {
		return found, fmt.Errorf("%.100q: %w", spec, err)
	}
	return found, nil
}

// findIDs returns the third and fourth fields of an entry. A number that is not listed stands for both.
func findIDs(ctx context.Context, g *guest.Client, table, name string) (ids [2]int, err error) {
	text, err := readGuestFile(ctx, g, table)
	if err != nil {
		return ids, err
	}
	for line := range strings.Lines(string(text)) {
		if fields := strings.Split(strings.TrimSpace(line), ":"); len(fields) > 3 && (fields[0] == name || fields[2] == name) {
			ids[0], _ = strconv.Atoi(fields[2])
			ids[1], _ = strconv.Atoi(fields[3])
			return ids, nil
		}
	}
	if number, err := strconv.ParseUint(name, 10, 32); err == nil {
		return [2]int{int(number), int(number)}, nil
	}
	if name == "root" {
		return ids, nil
	}
	return ids, errNoAccount
}

// readGuestFile gives nothing for a file that is not there.
func readGuestFile(ctx context.Context, g *guest.Client, name string) ([]byte, error) {
	content := boundedBuffer{name: name}
	if err := g.ReadFile(ctx, guest.Path{Name: name}, &content); err != nil && !errors.Is(err, errdefs.NotFound) {
		return nil, err
	}
	return content.data.Bytes(), nil
}

type boundedBuffer struct {
	name string
	data bytes.Buffer
}

func (b *boundedBuffer) Write(p []byte) (int, error) {
	if b.data.Len()+len(p) > maxGuestFile {
		return 0, errdefs.TooLarge.Errorf("the guest's %s is over the limit of %d MiB", b.name, maxGuestFile>>20)
	}
	return b.data.Write(p)
}

// makeWorkdir gives a missing working directory to the user, or to root if a later step makes the user.
func (j *job) makeWorkdir(ctx context.Context, g *guest.Client) (err error) {
	if j.hasWorkdir {
		return nil
	}
	var owner account
	if j.defaults.User != "" {
		if owner, err = findAccount(ctx, g, j.defaults.User); err != nil && !errors.Is(err, errNoAccount) {
			return err
		}
	}
	if err := makeDir(ctx, g, j.defaults.Dir, owner); err != nil {
		return fmt.Errorf("the working directory: %w", err)
	}
	j.hasWorkdir = true
	return nil
}

// findOwner resolves a --chown. As in Docker, a number that comes alone is the group's too. Nothing is root.
func findOwner(ctx context.Context, g *guest.Client, spec string) (account, error) {
	if number, err := strconv.ParseUint(cmp.Or(spec, "0"), 10, 32); err == nil {
		return account{int(number), int(number)}, nil
	}
	return findAccount(ctx, g, spec)
}

// isDirectory follows links.
func isDirectory(ctx context.Context, g *guest.Client, name string) (bool, error) {
	found, err := g.Stat(ctx, guest.Path{Name: name}, true)
	if errors.Is(err, errdefs.NotFound) {
		err = nil
	}
	return found.GetMode()&syscall.S_IFMT == syscall.S_IFDIR, err
}

// makeDir leaves one that exists as it is. Parents that it makes belong to root.
func makeDir(ctx context.Context, g *guest.Client, name string, owner account) error {
	found, err := g.Stat(ctx, guest.Path{Name: name}, true)
	if err == nil && found.GetMode()&syscall.S_IFMT != syscall.S_IFDIR {
		return errdefs.Invalid.Errorf("%.200q is not a directory", name)
	}
	if !errors.Is(err, errdefs.NotFound) {
		return err
	}
	return extractEntry(ctx, g, path.Dir(name), dirHeader(path.Base(name), owner))
}

// makeDirs gives the owner the parents that it makes too.
func makeDirs(ctx context.Context, g *guest.Client, name string, owner account) error {
	if exists, err := isDirectory(ctx, g, name); exists || err != nil || name == path.Dir(name) {
		return err
	} else if err := makeDirs(ctx, g, path.Dir(name), owner); err != nil {
		return err
	}
	return makeDir(ctx, g, name, owner)
}

func dirHeader(name string, owner account) *tar.Header {
	return &tar.Header{Typeflag: tar.TypeDir, Name: name, Mode: 0o755, Uid: owner.uid, Gid: owner.gid, ModTime: time.Now()}
}

func extractEntry(ctx context.Context, g *guest.Client, dir string, header *tar.Header) error {
	return extract(ctx, g, dir, guest.ExtractOptions{KeepOwners: true}, func(w io.Writer) error {
		archive := tar.NewWriter(w)
		return errors.Join(archive.WriteHeader(header), archive.Close())
	})
}
