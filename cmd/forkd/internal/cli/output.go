package cli

import (
	"encoding/base64"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"

	"github.com/spf13/cobra"
)

// note speaks on stderr, which leaves stdout to results.
func note(line string) { fmt.Fprintln(os.Stderr, "forkd:", line) }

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
