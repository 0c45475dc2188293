package build

import (
	"archive/tar"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"

	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

// mountsDir has what a step's bind and cache mounts show.
const mountsDir = wire.DiskDir + "/step"

func (j *job) checkSecretsOf(run *plan.Run) error {
	if run == nil {
		return nil
	}
	for _, m := range run.Mounts {
		if _, given := j.Secrets[m.ID]; m.Kind == plan.SecretMount && m.Required && !given {
			return errdefs.Invalid.Errorf("it needs the secret %.80q: give it with --secret, or in secrets", m.ID)
		}
	}
	return nil
}

func (p *plannedBuild) run(ctx context.Context, g *guest.Client, step plan.Step) error {
	j, run := p.job, step.Run
	command := guest.Command{Args: run.Args, Env: run.Env, Dir: run.Dir, User: run.User, Timeout: recipe.StepTimeout, Step: &wire.BuildStep{}}
	for _, proxy := range run.Proxies {
		if name, _, _ := strings.Cut(proxy, "="); !slices.ContainsFunc(run.Env, func(entry string) bool { return strings.HasPrefix(entry, name+"=") }) {
			command.Env = append(slices.Clip(command.Env), proxy)
		}
	}
	for i, m := range run.Mounts {
		if err := p.mount(ctx, g, &command, m, path.Join(mountsDir, fmt.Sprint(i))); err != nil {
			return fmt.Errorf("the mount at %.200s: %w", m.Target, err)
		}
	}
	err := errors.Join(guest.CheckArgs("the command", command.Args), guest.CheckText("its user or directory", command.User, command.Dir), checkEnv(command.Env))
	if err == nil && run.Dir != "" {
		err = makeDirs(ctx, g, run.Dir, account{})
	}
	if err != nil {
		return err
	}
	output := &recipe.Output{Log: j.log}
	exit, err := g.Run(ctx, command, output.Sink())
	if strings.HasPrefix(exit.GetFailure(), "the guest has no user") {
		return errdefs.Invalid.Errorf("%w %.100q", plan.ErrNoUser, run.User)
	} else if err := output.Verdict(recipe.Abridge(step.Title), exit, err); err != nil || len(run.Mounts) == 0 {
		return err
	}
	for i, m := range run.Mounts {
		if m.Kind == plan.CacheMount && !m.ReadOnly {
			p.saveCache(ctx, g, m.ID, path.Join(mountsDir, fmt.Sprint(i)))
		}
	}
	if err := g.Remove(ctx, guest.Path{Name: mountsDir}); !errors.Is(err, errdefs.NotFound) {
		return err
	}
	return nil
}

// checkEnv names no value, since one may be a secret.
func checkEnv(env []string) error {
	for _, entry := range env {
		if name, _, _ := strings.Cut(entry, "="); guest.CheckText("", entry) != nil {
			return errdefs.Invalid.Errorf("the variable %.60q holds a NUL character, or is over Linux's limit of 128 KiB", name)
		}
	}
	return nil
}

// mount adds one to a command. What it shows goes to source, outside the image.
func (p *plannedBuild) mount(ctx context.Context, g *guest.Client, command *guest.Command, m plan.Mount, source string) (err error) {
	mounted := &wire.StepMount{Target: m.Target, ReadOnly: m.ReadOnly, Uid: m.UID, Gid: m.GID, Mode: m.Mode}
	switch m.Kind {
	case plan.SecretMount:
		value, given := p.job.Secrets[m.ID]
		if given && m.Variable != "" {
			command.Env = plan.SetEnv(command.Env, m.Variable, string(value))
		}
		if mounted.Content = append([]byte{}, value...); !given || m.Target == "" {
			return nil
		}
	case plan.CacheMount:
		mounted.Source, err = source, p.restoreCache(ctx, g, m, source)
	case plan.BindMount:
		mounted.Source, err = source, p.fillBind(ctx, g, m, source)
	}
	command.Step.Mounts = append(command.Step.Mounts, mounted)
	return err
}

func (p *plannedBuild) fillBind(ctx context.Context, g *guest.Client, m plan.Mount, source string) error {
	files, err := p.filesOf(ctx, g, m.Source)
	if err != nil {
		return err
	} else if len(files) != 1 {
		return errdefs.Invalid.Errorf("its source is not found")
	}
	return extract(ctx, g, mountsDir, guest.ExtractOptions{KeepOwners: true}, func(w io.Writer) error {
		archive, name := tar.NewWriter(p.job.log.counting(w)), path.Base(source)
		if files[0].IsDir() {
			if err := archive.WriteHeader(dirHeader(name, account{})); err != nil {
				return err
			}
		}
		return cmp.Or(files[0].WriteTo(archive, name, func(header *tar.Header) {
			if m.Source.Stage == nil {
				header.Uid, header.Gid = 0, 0
			}
		}), archive.Close())
	})
}

// A cache mount lives on the host between steps, as a tar among its owner's uploads.
func cacheName(id string) string { return "cache " + id }

func (p *plannedBuild) restoreCache(ctx context.Context, g *guest.Client, m plan.Mount, source string) error {
	j, dir := p.job, dirHeader(path.Base(source), account{int(m.UID), int(m.GID)})
	dir.Mode = int64(m.Mode)
	if err := extractEntry(ctx, g, mountsDir, dir); err != nil || j.NoCache {
		return err
	}
	saved, err := j.service.Uploads.open(j.owner, j.service.Uploads.Named(j.owner, cacheName(m.ID)))
	if err != nil {
		return nil //nolint:nilerr // it is new, or has expired
	}
	defer saved.Close()
	return extract(ctx, g, source, guest.ExtractOptions{KeepOwners: true}, func(w io.Writer) error {
		_, err := io.Copy(j.log.counting(w), saved)
		return err
	})
}

// saveCache fails no build, since any cache may be lost.
func (p *plannedBuild) saveCache(ctx context.Context, g *guest.Client, name, source string) {
	j := p.job
	id, err := j.receive(func(w io.Writer) error { return g.Archive(ctx, guest.Path{Name: source}, w) })
	if err != nil {
		j.log.Line(fmt.Sprintf("warning: the cache %.200s is not kept: %v", name, err))
		return
	}
	j.service.Uploads.Name(j.owner, cacheName(name), id)
}
