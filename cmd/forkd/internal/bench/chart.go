package bench

import (
	"bytes"
	"fmt"
	"html"
	"math"
	"slices"
	"strings"
)

// The chart's layout, in pixels.
const (
	chartWidth, rowHeight = 960, 22
	barsLeft, barsWidth   = 290, 520
	margin                = 16
)

const ownColour, baselineColour, missedColour = "#2563eb", "#94a3b8", "#dc2626"

type drawing struct {
	bytes.Buffer
	y int
}

func (d *drawing) text(x int, attributes, text string) {
	fmt.Fprintf(d, `<text x="%d" y="%d" %s>%s</text>`+"\n", x, d.y, attributes, html.EscapeString(text))
}

func (d *drawing) line(attributes, text string) {
	d.y += rowHeight
	d.text(margin, attributes, text)
}

// bar takes the share of the full width.
func (d *drawing) bar(name string, share float64, colour, value string) {
	d.y += rowHeight
	width := max(1, int(min(share, 1)*barsWidth))
	d.text(barsLeft-8, `text-anchor="end"`, name)
	fmt.Fprintf(d, `<rect x="%d" y="%d" width="%d" height="14" fill="%s"/>`+"\n", barsLeft, d.y-12, width, colour)
	d.text(barsLeft+width+6, "", value)
}

// Chart draws the times and the targets as SVG.
func (p *Report) Chart() []byte {
	d := &drawing{}
	for _, line := range p.heading() {
		d.line("", line)
	}
	times := slices.DeleteFunc(slices.Clone(p.Series), func(s *Series) bool { return s.Unit != "ms" || s.Median <= 0 })
	least, most := math.Inf(1), 0.0
	for _, s := range times {
		least, most = min(least, s.Median/2), max(most, s.Median)
	}
	d.y += margin
	d.line(`font-weight="bold"`, "Median times, on a logarithmic scale. Baselines are grey.")
	for _, s := range times {
		colour := ownColour
		if first, _, _ := strings.Cut(s.Name, " "); slices.Contains([]string{"cold", "floor", "bare"}, first) {
			colour = baselineColour
		}
		d.bar(s.Name, math.Log(s.Median/least)/math.Log(most/least), colour, figure(s.Median)+" ms")
	}
	d.y += margin
	d.line(`font-weight="bold"`, "Targets. The line is the goal, and those that were missed are red.")
	top := d.y + 6
	for _, t := range p.Targets {
		d.bar(t.Name, t.Value/t.Bound/3, map[bool]string{true: ownColour, false: missedColour}[t.Met], figure(t.Value)+" ("+t.goal()+")")
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`+"\n"+
		`<rect width="100%%" height="100%%" fill="white"/>`+"\n"+`%s<path d="M%d %dV%d" stroke="black" stroke-dasharray="2 4" opacity="0.5"/>`+"\n</svg>\n",
		chartWidth, d.y+margin, d.Bytes(), barsLeft+barsWidth/3, top, d.y+6)
}
