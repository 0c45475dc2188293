package agent

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/guest/wire"
)

// commandFiles pass one command to a session's shell: its text, and a named pipe for each output. What the
// command leaves in the background keeps those pipes, and so never prints into a later command's output.
// They are in /dev, which is in memory and writable in every container too.
type commandFiles struct {
	within *container
	path   string
	// streams has a writer of each pipe, so that none ends before the shell has opened it.
	streams stdio
}

var pipeSuffixes = map[wire.Stream]string{wire.Stream_STREAM_STDOUT: ".1", wire.Stream_STREAM_STDERR: ".2"}

func openCommandFiles(within *container, owner account, id, command string, j *job) (*commandFiles, error) {
	f := &commandFiles{within: within, path: "/dev/.forkd-" + id}
	err := within.enter(func() error {
		text, err := os.OpenFile(f.path, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
		if err != nil {
			return err
		}
		owner.own(text)
		_, err = text.WriteString(command + "\n")
		err = errors.Join(err, text.Close())
		for stream, suffix := range pipeSuffixes {
			err = errors.Join(err, f.addPipe(f.path+suffix, stream, j))
		}
		return err
	})
	if owner.own(f.streams.files...); err != nil {
		f.finish()
	}
	return f, err
}

func (f *commandFiles) addPipe(path string, stream wire.Stream, j *job) error {
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return err
	}
	ours, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	writer, err := os.OpenFile(path, os.O_WRONLY|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return errors.Join(err, ours.Close())
	}
	f.streams.files = append(f.streams.files, writer)
	f.streams.outputs = append(f.streams.outputs, pumpFrom(ours, stream, func() *job { return j }))
	return nil
}

// line has the shell run the command.
func (f *commandFiles) line() string {
	return fmt.Sprintf(`\. %s </dev/null >%[1]s.1 2>%[1]s.2`+"\n", f.path)
}

// finish delivers the output so far, and removes the files.
func (f *commandFiles) finish() {
	f.streams.flush()
	f.streams.closeProgramEnds()
	_ = f.within.enter(func() error {
		return errors.Join(unix.Unlink(f.path), unix.Unlink(f.path+".1"), unix.Unlink(f.path+".2"))
	})
}
