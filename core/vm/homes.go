package vm

import (
	"errors"
	"os"
	"path/filepath"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/ident"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/vm/cgroup"
)

const (
	// groupsFile lists an instance's cgroups, since a later daemon may itself be in another.
	groupsFile = "cgroups"
	// groupPrefix is followed by the id of the first instance that the group held.
	groupPrefix = "forkd-"
)

// homes gives each instance a directory and its cgroups, and passes those of one that has ended on to the next.
// The directory comes first and goes last, so it marks whatever a crash leaves.
type homes struct {
	dir    string
	groups *cgroup.Host
	spares *fsutil.Spares[cgroup.Limits]
	// reusable has those that this daemon made, for as long as they have the limits that they were made with.
	reusable keyed.Table[*home]
}

type home struct {
	limits cgroup.Limits
	group  cgroup.Group
}

func newHomes(dir string, groups *cgroup.Host) *homes {
	return &homes{dir: dir, groups: groups, spares: fsutil.NewSpares[cgroup.Limits](dir, demolish)}
}

func (h *homes) path(id string) string { return filepath.Join(h.dir, id) }

// create returns the id with an error too.
func (h *homes) create(limits cgroup.Limits) (id string, err error) {
	id = ident.New("vm")
	if !h.spares.Take(limits, h.path(id)) {
		err = h.build(id, limits)
	}
	if err == nil {
		h.reusable.Put(id, &home{limits, listedIn(h.path(id))})
	}
	return id, err
}

// build records the groups before it makes them.
func (h *homes) build(id string, limits cgroup.Limits) error {
	if err := os.MkdirAll(h.path(id), 0o700); err != nil || limits == (cgroup.Limits{}) {
		return err
	}
	group, err := h.groups.Locate(groupPrefix+id, limits)
	if err == nil {
		err = os.WriteFile(filepath.Join(h.path(id), groupsFile), []byte(strings.Join(group, "\n")), 0o600)
	}
	if err != nil {
		return err
	}
	return h.groups.Create(groupPrefix+id, limits)
}

// limit is for an instance that was started with UnsetLimits.
func (h *homes) limit(id string, limits cgroup.Limits) error {
	if limits == (cgroup.Limits{}) {
		return nil
	}
	group := h.groupOf(id)
	if h.reusable.Take(id); len(group) == 0 {
		return errors.New("the VM was started in no cgroup")
	}
	return h.groups.Create(filepath.Base(group[0]), limits)
}

func (h *homes) groupOf(id string) cgroup.Group {
	if known := h.reusable.Get(id); known != nil {
		return known.group
	}
	return listedIn(h.path(id))
}

func listedIn(dir string) (group cgroup.Group) {
	for directory := range strings.SplitSeq(fsutil.Text(filepath.Join(dir, groupsFile)), "\n") {
		if strings.HasPrefix(filepath.Base(directory), groupPrefix+"vm-") {
			group = append(group, directory)
		}
	}
	return group
}

// removeGroup is for after the VMM has ended, as remove is. Both are safe to repeat.
func (h *homes) removeGroup(id string) error {
	h.reusable.Take(id)
	return listedIn(h.path(id)).Remove()
}

func (h *homes) remove(id string) error {
	dir, known := h.path(id), h.reusable.Take(id)
	if known == nil || !known.group.IsReusable() {
		return demolish(dir)
	}
	names, err := fsutil.Names(dir)
	for _, name := range names {
		if name != groupsFile {
			err = errors.Join(err, os.RemoveAll(filepath.Join(dir, name)))
		}
	}
	if err != nil {
		return err
	}
	return h.spares.Keep(known.limits, dir)
}

func demolish(dir string) error {
	if err := listedIn(dir).Remove(); err != nil {
		return err
	}
	return os.RemoveAll(dir)
}
