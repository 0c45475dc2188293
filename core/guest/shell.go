package guest

import (
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/forkd/forkd/core/errdefs"
)

const (
	// maxScript leaves room for the environment within Linux's limit on all arguments together.
	maxScript = 1 << 20
	// joinAndRun makes a shell run its arguments as one script.
	joinAndRun = `usual=$IFS IFS=; eval "set --; IFS=\$usual; unset usual; $*"`
)

// Shell returns the arguments that run a command line in bash if the image has it, and otherwise in sh.
func Shell(line string) []string {
	return []string{"/bin/sh", "-c", `command -v bash >/dev/null && exec bash -c "$1"; exec sh -c "$1"`, "sh", line}
}

// LoginShell is Shell for a shell that first reads its profile.
func LoginShell(line string) []string {
	return []string{"/bin/sh", "-c", `command -v bash >/dev/null && exec bash -lc "$1"; exec sh -lc "$1"`, "sh", line}
}

// joiner returns the start of a command that runs the script in args from pieces, or nil if args do not end in a shell's script.
func joiner(args []string) []string {
	last := len(args) - 1
	switch {
	case last < 2:
		return nil
	case slices.Equal(args, Shell(args[last])):
		return []string{"/bin/sh", "-c", `command -v bash >/dev/null && exec bash -c "$0" bash "$@"; exec sh -c "$0" sh "$@"`, joinAndRun}
	case slices.Contains([]string{"sh", "bash", "dash", "ash"}, path.Base(args[0])) && strings.HasPrefix(args[last-1], "-") && strings.HasSuffix(args[last-1], "c"):
		return append(slices.Clone(args[:last]), joinAndRun, args[0])
	}
	return nil
}

// CheckArgs is CheckText for a command, whose script may be longer if it is a shell's.
func CheckArgs(field string, args []string) error {
	if last := len(args) - 1; last > 0 && len(args[last]) > maxScript && joiner(args) != nil {
		return errdefs.Invalid.Errorf("%s: the script has %d bytes, and the limit is 1 MiB: write it to a file", field, len(args[last]))
	}
	return CheckText(field, splitScript(args)...)
}

// splitScript spreads a script that is too long for one argument over several.
func splitScript(args []string) []string {
	if len(args) == 0 || len(args[len(args)-1]) <= maxArgument || joiner(args) == nil {
		return args
	}
	split, script := joiner(args), args[len(args)-1]
	for len(script) > maxArgument {
		end := maxArgument
		for end > maxArgument-utf8.UTFMax && !utf8.RuneStart(script[end]) {
			end--
		}
		split, script = append(split, script[:end]), script[end:]
	}
	return append(split, script)
}
