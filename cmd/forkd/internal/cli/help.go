package cli

import (
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/errdefs"
)

const dailyGroup, hostGroup = "Daily use", "This host"

// Verbs are listed in the order in which a user meets them.
func init() { cobra.EnableCommandSorting = false }

// overview describes the daily verbs, and only names the others.
const overview = `Usage:
  forkd VERB [flags]

Examples:
{{.Example}}

` + dailyGroup + `:{{range .Commands}}{{if eq .GroupID "` + dailyGroup + `"}}
  {{rpad .Name 8}}{{.Short}}{{end}}{{end}}

More:{{range $group := slice .Groups 1}}
  {{rpad $group.Title 13}}{{range $.Commands}}{{if and (eq .GroupID $group.ID) .IsAvailableCommand}} {{.Name}}{{end}}{{end}}{{end}}

Flags:
{{.LocalFlags.FlagUsages}}
"forkd VERB --help" has each verb's flags and examples. The start of an id serves as the id.
`

// dockerVerbs has the nearest verb to each of Docker's that forkd lacks.
var dockerVerbs = map[string]string{
	"commit": "branch", "compose": "build", "create": "fork", "image": "images", "info": "capacity", "load": "unpack",
	"port": "forward", "save": "pack", "stats": "ls", "system": "df", "top": "ps", "unpause": "resume",
}

func addHelp(root *cobra.Command) {
	root.SetCompletionCommandGroupID(hostGroup)
	var add func(*cobra.Command)
	add = func(cmd *cobra.Command) {
		if example := examples[strings.TrimPrefix(cmd.CommandPath(), "forkd ")]; example != "" {
			cmd.Example = "  " + strings.ReplaceAll(example, "\n", "\n  ")
		}
		for _, child := range cmd.Commands() {
			add(child)
		}
	}
	add(root)
	for docker, verb := range dockerVerbs {
		cmd, _, _ := root.Find([]string{verb})
		cmd.SuggestFor = append(cmd.SuggestFor, docker)
	}
	// A template would be inherited by every verb.
	ordinary := root.UsageFunc()
	root.SetUsageFunc(func(cmd *cobra.Command) error {
		if cmd == root {
			root.SetUsageTemplate(overview)
		}
		return ordinary(cmd)
	})
}

var listers = map[string]string{
	"sandbox": "forkd ls", "snapshot": "forkd images", "volume": "forkd volume ls", "tenant": "forkd tenant list",
	"process": "forkd ps ID", "step": "forkd log ID", "token": "forkd tenant tokens NAME", "workspace": "forkd workspace list",
}

// nextStep returns a line on what to do after a failed call, unless the error has said that itself.
func nextStep(cmd *cobra.Command, err error) string {
	message := err.Error()
	if strings.Contains(message, "`forkd ") || strings.Contains(message, "did you mean") {
		return ""
	}
	subject, _, _ := strings.Cut(message, " ")
	refusal, isRefusal := errors.AsType[*api.Error](err)
	switch class := errdefs.ClassOf(err); {
	case class == errdefs.Unavailable && !isRefusal:
		return "\nCheck FORKD_URL, and that the daemon runs. On its host, `forkd logs` says why it has stopped."
	case !isRefusal || refusal.Errno != "":
		return ""
	case class == errdefs.Conflict && cmd.Name() != "restart" && (strings.Contains(message, " has failed") || strings.Contains(message, "panicked")):
		return "\n`forkd restart ID` boots a failed sandbox from its disk."
	case class == errdefs.NotFound && listers[subject] != "":
		return fmt.Sprintf("\n`%s` lists what exists.", listers[subject])
	case class == errdefs.OverQuota || (class == errdefs.Unavailable && strings.Contains(message, "the host is full")):
		return "\n`forkd capacity` shows what is free. Kill or pause some sandboxes, or queue with --wait-secs."
	case class == errdefs.Unavailable || class == errdefs.RolledBack:
		return "\nTry again."
	case class == errdefs.DiskFull:
		return "\n`forkd df` shows what takes the space, and `forkd prune` frees what nothing needs."
	case class == errdefs.Unsupported:
		return "\n`forkd doctor` says what this host can do."
	case class == errdefs.Internal:
		return "\n`forkd logs` may say more."
	case class == errdefs.Unauthorized || class == errdefs.Forbidden:
		return "\nFORKD_TOKEN or --daemon-token gives another token."
	}
	return fmt.Sprintf("\nSee `%s --help`", cmd.CommandPath())
}
