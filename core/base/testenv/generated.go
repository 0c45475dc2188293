package testenv

import (
	"fmt"
	"os"
	"strings"
	"testing"
)

// GeneratedMark stands in a page of the manual before the part that is made from the code.
const GeneratedMark = "<!-- `make docs` generates the rest of this page from the code. -->\n"

// Page is Markdown that is being generated.
type Page struct{ strings.Builder }

// Paragraph adds a block of any kind.
func (p *Page) Paragraph(format string, args ...any) { fmt.Fprintf(p, "\n"+format+"\n", args...) }

// Table adds nothing if there are no rows.
func (p *Page) Table(header []string, rows [][]string) {
	if len(rows) == 0 {
		return
	}
	p.Paragraph("| %s |\n%s|", strings.Join(header, " | "), strings.Repeat("|---", len(header)))
	for _, row := range rows {
		for _, cell := range row {
			fmt.Fprintf(p, "| %s ", strings.NewReplacer("|", `\|`, "<", "&lt;").Replace(cell))
		}
		p.WriteString("|\n")
	}
}

// RequireIn fails unless a file ends with the page. Under `make docs` it writes that.
func (p *Page) RequireIn(t testing.TB, file string) {
	t.Helper()
	text, err := os.ReadFile(file)
	written, generated, _ := strings.Cut(string(text), GeneratedMark)
	if err == nil && os.Getenv("FORKD_GENERATE_DOCS") != "" {
		err = os.WriteFile(file, []byte(written+GeneratedMark+p.String()), 0o644)
	} else if err == nil && generated != p.String() {
		t.Errorf("%s is out of date: run `make docs`", file)
	}
	if err != nil {
		t.Fatal(err)
	}
}
