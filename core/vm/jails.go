package vm

import (
	"cmp"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/config"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin/hypervisor"
	"github.com/forkd/forkd/core/vm/backend"
)

// CheckJails says why VMMs are not put in jails, if so.
func CheckJails(cfg config.Config, backends *backend.Set) error {
	var reason error
	switch vmm := backends.Hypervisor; {
	case cfg.Jail != nil && !*cfg.Jail:
		reason = errors.New("the key jail is false")
	case !vmm.Info.GetConfines():
		reason = errors.New(cmp.Or(vmm.Info.GetConfinementNote(), "the hypervisor "+vmm.Name+" makes none"))
	case !backends.Storage.Info.GetServesJails():
		reason = fmt.Errorf("the storage backend %s does not serve jails; if it is built in, its helper is an older forkd's, which ends with its sandboxes", backends.Storage.Name)
	case !host.HasIDs(cfg.JailFirstID, config.JailIDs):
		reason = fmt.Errorf("this user namespace lacks the %d ids from %d on: set jail_first_id", config.JailIDs, cfg.JailFirstID)
	default:
		return nil
	}
	return errdefs.Unsupported.Errorf("VMMs run as the daemon's user, in no jail: %w", reason)
}

// Jails gives each VMM a uid that no other has. The zero value gives none, and so no jail.
type Jails struct {
	// first is the gid of all. The uids follow it.
	first      uint32
	maxThreads uint32

	mu     sync.Mutex
	byID   map[string]uint32
	holder map[uint32]string
}

// Enable is for before the first instance is started or recovered.
func (j *Jails) Enable(cfg config.Config) {
	j.first, j.maxThreads = cfg.JailFirstID, uint32(cfg.Limits.VMMThreads)
	j.byID, j.holder = map[string]uint32{}, map[uint32]string{}
}

// assign starts its search at random, so that a uid is seldom used again soon, or by another daemon.
func (j *Jails) assign(id string) (*hypervisor.Confinement, error) {
	if j.first == 0 {
		return &hypervisor.Confinement{}, nil
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	const count = config.JailIDs - 1
	start := rand.Uint32N(count)
	for i := range uint32(count) {
		if uid := j.first + 1 + (start+i)%count; j.holder[uid] == "" {
			j.byID[id], j.holder[uid] = uid, id
			return &hypervisor.Confinement{Uid: uid, Gid: j.first, MaxThreads: j.maxThreads}, nil
		}
	}
	return nil, errdefs.Unavailable.Errorf("the host is full: all %d uids for VMMs are in use", count)
}

// adopt learns the uid of a VMM that an earlier daemon started.
func (j *Jails) adopt(id string, pid int) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if uid := host.ProcessUser(pid); j.first != 0 && uid != 0 {
		j.byID[id], j.holder[uid] = uid, id
	}
}

// release is for after the VMM has ended.
func (j *Jails) release(id string) {
	j.mu.Lock()
	defer j.mu.Unlock()
	delete(j.holder, j.byID[id])
	delete(j.byID, id)
}
