package build

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/image/oci"
	"github.com/forkd/forkd/core/snapshot/recipe"
	"github.com/forkd/forkd/core/vm"
)

// steps are those of a template.
func (j *job) steps() (steps []cachedStep) {
	if j.image != nil {
		steps = j.imageSteps(j.image, j.machine)
	}
	if len(j.Packages) > 0 && !j.packagesInImage() {
		names := slices.Compact(slices.Sorted(slices.Values(j.Packages)))
		steps = append(steps, cachedStep{title: "packages " + recipe.Abridge(strings.Join(names, " ")), key: digest("packages", names), work: j.installPackages})
	}
	for _, step := range j.Steps {
		if step.Copy != nil {
			steps = append(steps, j.copyStep(*step.Copy))
		} else {
			steps = append(steps, j.runStep(step.Run))
		}
	}
	return steps
}

func (j *job) imageSteps(image *oci.Image, machine vm.Machine) []cachedStep {
	steps := j.blankSteps(machine)
	for _, layer := range image.Layers {
		steps = append(steps, j.layerStep(layer))
	}
	return steps
}

func (j *job) layerStep(layer oci.Layer) cachedStep {
	name := fmt.Sprintf("layer %.19s", layer.DiffID)
	work := func(ctx context.Context, g *guest.Client) error {
		err := extract(ctx, g, "/", guest.ExtractOptions{Layer: true}, func(w io.Writer) error { return layer.WriteTar(j.log.counting(w), j.machine.DiskMiB<<20) })
		if errors.Is(err, oci.ErrTooLarge) {
			err = errGuestFull
		}
		if err != nil {
			return fmt.Errorf("the image's %s: %w", name, err)
		}
		return nil
	}
	return cachedStep{title: fmt.Sprintf("%s, %.1f MiB", name, float64(layer.Size)/(1<<20)), key: layer.DiffID, diskOnly: true, isContent: true, work: work}
}

func (j *job) runStep(line string) cachedStep {
	work := func(ctx context.Context, g *guest.Client) error {
		if err := j.makeWorkdir(ctx, g); err != nil {
			return err
		}
		command := guest.Command{Args: guest.Shell(line), Env: j.defaults.Env, Dir: j.defaults.Dir, Timeout: recipe.StepTimeout}
		output := &recipe.Output{Log: j.log}
		exit, err := g.Run(ctx, command, output.Sink())
		return output.Verdict(fmt.Sprintf("the command %.200q", line), exit, err)
	}
	return cachedStep{title: "run " + recipe.Abridge(line), key: digest("run", line, j.defaults), work: work}
}

func (j *job) copyStep(c Copy) cachedStep {
	c.To = j.resolve(c.To)
	work := func(ctx context.Context, g *guest.Client) error {
		if err := j.makeWorkdir(ctx, g); err != nil {
			return err
		}
		if err := j.copy(ctx, g, c); err != nil {
			return fmt.Errorf("the copy to %.200q: %w", c.To, err)
		}
		return nil
	}
	return cachedStep{title: "copy to " + recipe.Abridge(c.To), key: digest("copy", c, j.defaults.Dir, j.defaults.User), work: work}
}

func (j *job) copy(ctx context.Context, g *guest.Client, c Copy) error {
	archive, err := j.upload(c.Upload)
	if err != nil {
		return err
	}
	var owner account
	if c.Owner != "" {
		if owner, err = findAccount(ctx, g, c.Owner); err != nil {
			return err
		}
		if err := makeDir(ctx, g, c.To, owner); err != nil {
			return err
		}
	}
	now := time.Now()
	return extract(ctx, g, c.To, guest.ExtractOptions{KeepOwners: true}, func(w io.Writer) error {
		return oci.Rewrite(j.log.counting(w), archive, func(header *tar.Header) error {
			header.Uid, header.Gid, header.Uname, header.Gname = owner.uid, owner.gid, "", ""
			header.Mode &= 0o1777
			// Clients leave times out, so that uploads repeat. Make and Python would take the file for unchanged.
			if header.ModTime.Unix() <= 0 {
				header.ModTime = now
			}
			return nil
		})
	})
}
