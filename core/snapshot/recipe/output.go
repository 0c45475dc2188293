package recipe

import (
	"strings"
	"time"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/wire"
)

const (
	// StepTimeout is how long a command or the code in warm may take.
	StepTimeout = time.Hour
	// reportedOutput is how much of a failed step's output its error quotes.
	reportedOutput = 2000
)

// Output keeps the end of what a step prints, and passes all of it to the log if there is one.
type Output struct {
	Log  Log
	tail []byte
}

// Sink takes a job's output.
func (o *Output) Sink() guest.Sink { return guest.Sink{Write: o.write, Live: o.Log != nil} }

func (o *Output) write(stream wire.Stream, data []byte) {
	// The traceback repeats the error, and nobody asked for the last value.
	if stream != wire.Stream_STREAM_STDOUT && stream != wire.Stream_STREAM_STDERR && stream != wire.Stream_STREAM_TRACEBACK {
		return
	}
	o.tail = append(o.tail, data...)
	o.tail = o.tail[max(0, len(o.tail)-reportedOutput):]
	if o.Log != nil {
		o.Log.Write(data)
	}
}

// Verdict returns the error for a step that has failed, with the end of its output.
func (o *Output) Verdict(step string, exit *wire.Exit, err error) error {
	switch failure := exit.GetFailure(); {
	case err != nil:
		return err
	case exit.GetTimedOut():
		return errdefs.Invalid.Errorf("%s took more than %s:\n%s", step, StepTimeout, o.tail)
	case strings.HasPrefix(failure, "/bin/sh: no such file"):
		return errdefs.Invalid.Errorf("%s needs a shell, and the image has no /bin/sh", step)
	case exit.GetOomKilled() && exit.GetCode() != 0:
		return errdefs.Invalid.Errorf("%s ran out of memory: give the guest more (memory_mib)\n%s", step, o.tail)
	case exit.GetCode() != 0:
		return errdefs.Invalid.Errorf("%s failed with status %d:\n%s%.1000s", step, exit.GetCode(), o.tail, failure)
	}
	return nil
}

// Abridge makes a title of text that may be a whole script.
func Abridge(text string) string {
	const longest = 100
	title := []rune(strings.Join(strings.Fields(text), " "))
	if len(title) > longest {
		return string(title[:longest]) + "…"
	}
	return string(title)
}
