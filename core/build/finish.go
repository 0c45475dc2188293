package build

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/forkd/forkd/core/guest"
)

// rehearsalTimeout is for an image whose sh or python3 never returns.
const rehearsalTimeout = 5 * time.Minute

// A parent goes through the motions that its children will. What that reads
// from the disk is then shared by all, and not read again by each.
var (
	rehearsedCommand = []string{"sh", "-c", `bash -c 'ls / | cat' ; python3 -c pass`}
	rehearsedCode    = `(lambda m: (m @ m).sum() + np.arange(9).mean())(np.random.rand(64, 64)), repr(np.ones(2)), np.random.default_rng().random()`
)

// finish is the work that is never cached on its own: what the snapshot's memory should hold.
func (j *job) finish(ctx context.Context, g *guest.Client) error {
	if j.defaults.User != j.inherited.User || (j.from == nil && j.defaults.User != "") {
		if _, err := findAccount(ctx, g, j.defaults.User); err != nil {
			return fmt.Errorf("the user %w", err)
		}
	}
	if err := j.explainFullDisk(j.makeWorkdir(ctx, g)); err != nil {
		return err
	}
	prepare := j.rehearse
	if j.from != nil && j.from.Machine == j.machine {
		prepare = j.moveInterpreter
	}
	if err := prepare(ctx, g); err != nil {
		return err
	}
	if err := j.warm(ctx, g); err != nil {
		return err
	}
	if err := j.serve(ctx, g); err != nil {
		return err
	}
	j.log.line("saving")
	return nil
}

func (j *job) command(args []string, timeout time.Duration) guest.Command {
	return guest.Command{Args: args, Env: j.defaults.Env, Dir: j.defaults.Dir, User: j.defaults.User, Timeout: timeout}
}

func (j *job) code(source string, timeout time.Duration) guest.Code {
	return guest.Code{Source: source, Env: j.defaults.Env, Dir: j.defaults.Dir, User: j.defaults.User, Timeout: timeout}
}

// rehearse ignores the outcomes: an image need have neither a shell nor Python.
func (j *job) rehearse(ctx context.Context, g *guest.Client) error {
	ignored := new(output).sink()
	_, runErr := g.Run(ctx, j.command(rehearsedCommand, rehearsalTimeout), ignored)
	_, evalErr := g.Eval(ctx, j.code(rehearsedCode, rehearsalTimeout), ignored)
	return errors.Join(runErr, evalErr, j.site.Renew(ctx))
}

// moveInterpreter brings the one that was inherited to the new defaults. Another user needs a new one.
func (j *job) moveInterpreter(ctx context.Context, g *guest.Client) (err error) {
	ignored := new(output).sink()
	if j.defaults.User != j.inherited.User {
		if _, err := g.Eval(ctx, j.code("__import__('os')._exit(0)", rehearsalTimeout), ignored); err != nil {
			return err
		}
		return j.rehearse(ctx, g)
	}
	if j.defaults.Dir != j.inherited.Dir {
		_, err = g.Eval(ctx, j.code(fmt.Sprintf("__import__('os').chdir(bytes.fromhex('%x'))", j.defaults.Dir), rehearsalTimeout), ignored)
	}
	return err
}

// warm starts the interpreter even with nothing to run in it, if the image has one.
func (j *job) warm(ctx context.Context, g *guest.Client) error {
	if j.Warm == "" {
		_, err := g.Eval(ctx, j.code("", rehearsalTimeout), new(output).sink())
		return err
	}
	j.log.line("warm " + abridge(j.Warm))
	output := j.newOutput()
	exit, err := g.Eval(ctx, j.code(j.Warm, stepTimeout), output.sink())
	return output.verdict("the code in warm", exit, err)
}
