package client

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/forkd/forkd/bridge/api"
)

// trialOutput is how much of the end of an attempt's output is kept.
const trialOutput = 1 << 20

// Trial makes an attempt out of commands. Each sees the attempt's index in FORKD_ATTEMPT.
type Trial struct {
	// Commands has the arguments for each attempt, which fails if that does.
	Commands [][]string
	// Check, if set, is a script that must then succeed.
	Check string
	// Score, if set, is a script that prints the score on its last line. Otherwise that is 1.
	Score     string
	Cwd, User string
	// AfterCommand, if set, is called once an attempt's command has ended, also if it failed.
	AfterCommand func(ctx context.Context, index int, child string) error
}

// Try returns an Exploration's Try.
func (t *Trial) Try(c *Client) func(ctx context.Context, index int, child string) (float64, string, error) {
	return func(ctx context.Context, index int, child string) (score float64, output string, err error) {
		var transcript []byte
		run := func(what string, args []string) (lastLine string, err error) {
			request := api.ProcessRequest{Args: args, Cwd: t.Cwd, User: t.User, Env: map[string]string{"FORKD_ATTEMPT": strconv.Itoa(index)}}
			process, err := c.StartProcess(ctx, child, request)
			if err != nil {
				return "", err
			}
			var stdout []byte
			exit, err := process.Follow(ctx, 0, func(piece Output) error {
				if transcript = appendTail(transcript, piece.Data); piece.Stream == api.StreamStdout {
					stdout = appendTail(stdout, piece.Data)
				}
				return nil
			})
			if err == nil && exit.ExitCode != 0 {
				err = fmt.Errorf("%s exited with %d", what, exit.ExitCode)
				if exit.Error != nil {
					err = fmt.Errorf("%s: %s", what, *exit.Error)
				}
			}
			text := strings.TrimSpace(string(stdout))
			return strings.TrimSpace(text[strings.LastIndexByte(text, '\n')+1:]), err
		}
		printed := "1"
		if _, err = run("the command", t.Commands[index]); t.AfterCommand != nil && ctx.Err() == nil {
			err = errors.Join(err, t.AfterCommand(ctx, index, child))
		}
		if err == nil && t.Check != "" {
			_, err = run("the check", api.Shell(t.Check))
		}
		if err == nil && t.Score != "" {
			printed, err = run("the score's command", api.Shell(t.Score))
		}
		if err == nil {
			if score, err = strconv.ParseFloat(printed, 64); err != nil {
				err = fmt.Errorf("the last line of the score's command is %.80q, which is no number", printed)
			}
		}
		return score, strings.ToValidUTF8(string(transcript[max(0, len(transcript)-trialOutput):]), "\ufffd"), err
	}
}

func appendTail(kept, more []byte) []byte {
	if len(kept) > 2*trialOutput {
		kept = append(kept[:0], kept[len(kept)-trialOutput:]...)
	}
	return append(kept, more...)
}
