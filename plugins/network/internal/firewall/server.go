package firewall

import (
	"context"
	"os"
	"path/filepath"
	"sync"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/keyed"
	"github.com/forkd/forkd/core/egress/policy"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/network"
)

// Driver makes one backend's links. Each link has a directory, which outlives the helper.
type Driver interface {
	// Probe changes nothing on the host.
	Probe() (*network.Info, error)
	// Start is called before the first link, until it succeeds, by a helper that serves a daemon.
	Start() error
	// Prepare makes the directory too, unless it is there.
	Prepare(dir string) (Link, error)
	// Adopt takes over the link that an earlier helper left in a directory.
	Adopt(dir string) (Link, error)
	// Stop undoes Start, also an earlier helper's. No link is left.
	Stop()
}

// Link is one guest's. Calls to it never overlap.
type Link interface {
	Firewall() *Firewall
	Describe() *network.Link
	// Enforce follows each change of the firewall's policy.
	Enforce(*policy.Policy) error
	// Abandon closes the firewall, and leaves the link as the helper's death would, to be adopted.
	Abandon()
	// Release closes the firewall and frees the link, without waiting for the kernel. It may take the directory away.
	Release()
}

type server struct {
	network.UnimplementedNetworkServer
	driver Driver
	// unfit is set if the settings are wrong.
	unfit error
	dir   string

	starting sync.Mutex
	started  bool

	locks keyed.Locks
	links keyed.Table[Link]
}

// NewServer serves the network contract with a driver, in a detached helper.
// The setting "dns" names the resolvers.
func NewServer(env plugin.Env, build func(*Host) Driver) network.NetworkServer {
	host, err := NewHost(env.Settings["dns"])
	return &server{driver: build(host), unfit: err, dir: env.StateDir}
}

func (s *server) Probe(context.Context, *network.ProbeRequest) (*network.Info, error) {
	if s.unfit != nil {
		return nil, s.unfit
	}
	return s.driver.Probe()
}

// start tries again after a failure, since a helper may live long.
func (s *server) start() (err error) {
	s.starting.Lock()
	defer s.starting.Unlock()
	if err = s.unfit; err == nil && !s.started {
		err = s.driver.Start()
		s.started = err == nil
	}
	return err
}

// find returns a link, and otherwise gets one from the driver. The caller holds its lock.
func (s *server) find(id string, get func(dir string) (Link, error)) (Link, error) {
	if link := s.links.Get(id); link != nil {
		return link, nil
	}
	if err := s.start(); err != nil {
		return nil, err
	}
	link, err := get(filepath.Join(s.dir, id))
	if err == nil {
		s.links.Put(id, link)
	}
	return link, err
}

func (s *server) Prepare(_ context.Context, instance *network.Instance) (*network.Link, error) {
	defer s.locks.Acquire(instance.GetId())()
	link, err := s.find(instance.GetId(), func(dir string) (Link, error) {
		if fsutil.Exists(dir) {
			if link, err := s.driver.Adopt(dir); err == nil {
				return link, nil
			}
		}
		return s.driver.Prepare(dir)
	})
	if err != nil {
		return nil, err
	}
	return link.Describe(), nil
}

func (s *server) Bind(ctx context.Context, request *network.PolicyRequest) (*network.Done, error) {
	return s.SetPolicy(ctx, request)
}

func (s *server) SetPolicy(_ context.Context, request *network.PolicyRequest) (*network.Done, error) {
	defer s.locks.Acquire(request.GetId())()
	link, err := s.find(request.GetId(), func(dir string) (Link, error) {
		if !fsutil.Exists(dir) {
			return nil, errdefs.NotFound.Errorf("instance %s has no link", request.GetId())
		}
		return s.driver.Adopt(dir)
	})
	if err != nil {
		return nil, err
	}
	next, err := link.Firewall().compile(request)
	if err != nil {
		return nil, err
	}
	link.Firewall().adopt(next)
	if err := link.Enforce(next.policy); err != nil {
		// Half a policy is none: the link stays closed until it is bound again.
		s.links.Take(request.GetId()).Abandon()
		return nil, err
	}
	return &network.Done{}, nil
}

func (s *server) Wait(ctx context.Context, instance *network.Instance) (*network.Done, error) {
	if link := s.links.Get(instance.GetId()); link != nil && link.Firewall().rules.Load() != nil {
		select {
		case <-link.Firewall().open.Done():
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	return &network.Done{}, nil
}

func (s *server) Denials(_ context.Context, instance *network.Instance) (*network.DenialList, error) {
	if link := s.links.Get(instance.GetId()); link != nil {
		return link.Firewall().denials.list(), nil
	}
	return &network.DenialList{}, nil
}

func (s *server) Release(_ context.Context, instance *network.Instance) (*network.Done, error) {
	defer s.locks.Acquire(instance.GetId())()
	if link := s.links.Take(instance.GetId()); link != nil {
		link.Release()
	}
	return &network.Done{}, os.RemoveAll(filepath.Join(s.dir, instance.GetId()))
}

// List is a daemon's first call after Probe, so the driver gets ready for its first spawn.
func (s *server) List(context.Context, *network.ListRequest) (*network.Instances, error) {
	if err := s.start(); err != nil {
		return nil, err
	}
	ids, err := plugin.IDsIn(s.dir)
	return &network.Instances{Ids: ids}, err
}

func (s *server) Retire() bool {
	if ids, err := plugin.IDsIn(s.dir); err != nil || len(ids) > 0 {
		return false
	}
	s.driver.Stop()
	return true
}
