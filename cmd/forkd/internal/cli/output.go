package cli

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/forkd/forkd/bridge/api"
)

// note speaks on stderr, which leaves stdout to results.
func note(line string) { fmt.Fprintln(os.Stderr, "forkd:", line) }

// warn passes on the warning of a sandbox or a snapshot, if it has one.
func warn(name, warning string) {
	if warning != "" {
		note(plainText("warning: "+name+": "+warning, "\n"))
	}
}

func warnOf(sandboxes []api.Sandbox, err error) ([]api.Sandbox, error) {
	for _, sandbox := range sandboxes {
		warn(sandbox.ID, sandbox.Warning)
	}
	return sandboxes, err
}

// plainText keeps a guest's or user's text from steering the terminal.
func plainText(text, allowed string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) || strings.ContainsRune(allowed, r) {
			return r
		}
		return ' '
	}, text)
}

func addJSONFlag(cmd *cobra.Command) *cobra.Command {
	cmd.Flags().Bool("json", false, "print JSON")
	return cmd
}

func wantsJSON(cmd *cobra.Command) bool {
	wanted, _ := cmd.Flags().GetBool("json")
	return wanted
}

func printJSON(value any) error {
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(value)
}

// printValue prints text, or with --json the value.
func printValue(cmd *cobra.Command, value any, text string) error {
	if wantsJSON(cmd) {
		return printJSON(value)
	}
	_, err := fmt.Println(plainText(text, "\n"))
	return err
}

// printTable prints a row for each item, or with --json the items.
func printTable[Item any](cmd *cobra.Command, items []Item, header string, row func(Item) []any) error {
	if wantsJSON(cmd) {
		return printJSON(items)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, strings.Join(strings.Fields(header), "\t"))
	for _, item := range items {
		var cells []string
		for _, cell := range row(item) {
			cells = append(cells, plainText(fmt.Sprint(cell), ""))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

func age(createdAtUnix int64) time.Duration {
	return time.Since(time.Unix(createdAtUnix, 0)).Truncate(time.Second)
}

func mebibytes(bytes int64) string { return fmt.Sprintf("%.1f MiB", float64(bytes)/(1<<20)) }

func decodeTo(out io.Writer, encoded string) error {
	_, err := io.Copy(out, base64.NewDecoder(base64.StdEncoding, strings.NewReader(encoded)))
	return err
}

var plainInShell = regexp.MustCompile(`^[\w.:/-]+$`)

func quoteForShell(word string) string {
	if plainInShell.MatchString(word) {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}

func printNames(cmd *cobra.Command, names []string) error {
	if len(names) == 0 && !wantsJSON(cmd) {
		return nil
	}
	return printValue(cmd, append([]string{}, names...), strings.Join(names, "\n"))
}
