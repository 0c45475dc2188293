package agent

import (
	"io"

	"github.com/forkd/forkd/core/guest/wire"
)

// runFileJob writes its output to j, and finishes it. Input that was cut off ends in an error, not in io.EOF.
func runFileJob(j *job, _ *wire.FileOp, _ io.Reader) { j.fail(errTooOld) }
