//go:build linux && amd64

package cli

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"

	"github.com/forkd/forkd/core/base/testenv"
)

const repository = "../../../../"

func visibleVerbs(parent *cobra.Command) (verbs []*cobra.Command) {
	for _, cmd := range parent.Commands() {
		if !cmd.Hidden {
			verbs = append(append(verbs, cmd), visibleVerbs(cmd)...)
		}
	}
	return verbs
}

func addFlags(page *testenv.Page, flags *pflag.FlagSet) {
	var rows [][]string
	flags.VisitAll(func(flag *pflag.Flag) {
		kind, usage := pflag.UnquoteUsage(flag)
		name := strings.TrimSpace("--" + flag.Name + " " + strings.ToUpper(strings.TrimSuffix(strings.TrimSuffix(kind, "Array"), "s")))
		if flag.Shorthand != "" {
			name = "-" + flag.Shorthand + "`, `" + name
		}
		if !slices.Contains([]string{"", "0", "false", "[]"}, flag.DefValue) {
			usage += " (default " + flag.DefValue + ")"
		}
		if !flag.Hidden {
			rows = append(rows, []string{"`" + name + "`", usage})
		}
	})
	page.Table([]string{"Flag", "Meaning"}, rows)
}

func TestTheReferenceIsCurrent(t *testing.T) {
	root, page := newRoot(), &testenv.Page{}
	page.Paragraph("## Verbs")
	var groups [][]string
	for _, group := range root.Groups() {
		var links []string
		for _, cmd := range visibleVerbs(root) {
			if cmd.GroupID == group.ID {
				links = append(links, "["+cmd.Name()+"](#forkd-"+cmd.Name()+")")
			}
		}
		groups = append(groups, []string{group.Title, strings.Join(links, ", ")})
	}
	page.Table([]string{"For", "Verbs"}, groups)
	page.Paragraph("`forkd completion bash` prints a script that completes verbs, flags, ids and tags; so do `zsh` and `fish`. Every verb takes these flags:")
	addFlags(page, root.PersistentFlags())
	for _, cmd := range visibleVerbs(root) {
		page.Paragraph("### %s", cmd.CommandPath())
		page.Paragraph("`%s %s`", cmd.Parent().CommandPath(), cmd.Use)
		page.Paragraph("%s", cmp.Or(cmd.Long, cmd.Short+"."))
		if len(cmd.Aliases) > 0 {
			page.Paragraph("Also called `%s`.", strings.Join(cmd.Aliases, "` and `"))
		}
		page.Paragraph("```sh\n%s\n```", strings.ReplaceAll(strings.TrimPrefix(cmd.Example, "  "), "\n  ", "\n"))
		addFlags(page, cmd.LocalFlags())
	}
	page.RequireIn(t, repository+"docs/reference/cli.md")
}

func TestEveryVerbHasAnExampleOfItself(t *testing.T) {
	verbs := visibleVerbs(newRoot())
	for _, cmd := range verbs {
		assert.Contains(t, cmd.Example, cmd.CommandPath())
	}
	assert.Len(t, examples, len(verbs)+1)
}

// checkCall parses a call as the program would. Prose may leave out arguments and the values of flags.
func checkCall(args []string, isWhole bool) error {
	root := newRoot()
	root.InitDefaultCompletionCmd()
	cmd, rest, err := root.Find(args)
	if err != nil {
		return err
	}
	cmd.InitDefaultHelpFlag()
	if err = cmd.ParseFlags(rest); !isWhole && errors.As(err, new(*pflag.ValueRequiredError)) {
		return nil
	} else if err != nil || (!isWhole && !cmd.HasSubCommands()) {
		return err
	}
	return errors.Join(cmd.ValidateArgs(cmd.Flags().Args()), cmd.ValidateRequiredFlags(), cmd.ValidateFlagGroups())
}

// commandsIn returns the simple commands of a script, with a stand-in for whatever is expanded.
func commandsIn(script string) (commands [][]string, err error) {
	file, err := syntax.NewParser().Parse(strings.NewReader(script), "")
	if err != nil {
		return nil, err
	}
	for node := range syntax.Preorder(file) {
		if call, isCall := node.(*syntax.CallExpr); isCall && len(call.Args) > 0 {
			var words []string
			for _, word := range call.Args {
				text, _ := expand.Literal(&expand.Config{Env: expand.FuncEnviron(func(string) string { return "x" })}, word)
				words = append(words, cmp.Or(text, "x"))
			}
			commands = append(commands, words)
		}
	}
	return commands, nil
}

var (
	fenced  = regexp.MustCompile("(?ms)^```(\\w*)\n(.*?)^```$")
	inlined = regexp.MustCompile("`((?:sudo )?(?:forkd|make) [^`]*)`")
	// A usage line is no command.
	usageLine = regexp.MustCompile("(?m)^`forkd [^`]*`$")
)

func TestEveryCommandInTheManualIsUnderstood(t *testing.T) {
	makefile, err := os.ReadFile(repository + "Makefile")
	require.NoError(t, err)
	checked := 0
	check := func(page, script string, isWhole bool) {
		commands, err := commandsIn(script)
		assert.NoError(t, err, "%s: %s", page, script)
		for _, words := range commands {
			if words[0] == "sudo" {
				words = words[1:]
			}
			switch checked++; words[0] {
			case "forkd":
				assert.NoError(t, checkCall(words[1:], isWhole), "%s: %v", page, words)
			case "make":
				assert.Regexp(t, `(?m)^(\S+ )*`+words[1]+`( \S+)*:`, string(makefile), page)
			}
		}
	}
	pages := []string{repository + "README.md"}
	require.NoError(t, filepath.WalkDir(repository+"docs", func(path string, _ fs.DirEntry, err error) error {
		if strings.HasSuffix(path, ".md") {
			pages = append(pages, path)
		}
		return err
	}))
	for _, page := range pages {
		text, err := os.ReadFile(page)
		require.NoError(t, err)
		for _, block := range fenced.FindAllStringSubmatch(string(text), -1) {
			if block[1] == "sh" {
				check(page, block[2], true)
			}
		}
		for _, span := range inlined.FindAllStringSubmatch(usageLine.ReplaceAllString(fenced.ReplaceAllString(string(text), ""), ""), -1) {
			check(page, span[1], false)
		}
	}
	check("the overview", examples["forkd"], true)
	assert.Greater(t, checked, 200)
	require.Error(t, checkCall([]string{"fork", "--absent"}, false))
	require.Error(t, checkCall([]string{"volume", "absent"}, false))
	require.Error(t, checkCall([]string{"rollback", "x"}, true))
}
