package guesttest

import (
	"regexp"
	"strconv"
	"strings"

	"github.com/forkd/forkd/core/guest/wire"
)

// The stand-in's Python has one statement to a line or between semicolons: NAME = E, NAME += E, print(E),
// time.sleep(SECONDS), raise TYPE('text'), import, pass, or E. An expression E is a sum of names, integers and
// strings in single quotes. A value is held as its repr. Variables are in memory alone, so a boot loses them.
var (
	assignment = regexp.MustCompile(`^(\w+) (\+?)= (.+)$`)
	invocation = regexp.MustCompile(`^(print|time\.sleep|raise \w+)\((.*)\)$`)
	literal    = regexp.MustCompile(`^(-?\d+|'[^']*'|True|False|None)$`)
	identifier = regexp.MustCompile(`^\w+$`)
)

// exception is "Type: message".
type exception string

func (g *Guest) stepCode(j *job) {
	var value string
	for p := &j.Program; p.Rest != ""; {
		line, rest := p.Rest, ""
		if end := strings.IndexAny(line, ";\n"); end >= 0 {
			line, rest = line[:end], strings.TrimSpace(line[end+1:])
		}
		var raised exception
		if value, raised, p.Resumed = g.interpret(j, strings.TrimSpace(line)); p.Resumed {
			return
		} else if raised != "" {
			j.print(wire.Stream_STREAM_ERROR, []byte(raised))
			j.print(wire.Stream_STREAM_TRACEBACK, []byte("Traceback (most recent call last):\n"+raised+"\n"))
			g.finish(j, &wire.Exit{Code: 1})
			return
		}
		p.Rest = rest
	}
	if value == "None" {
		value = ""
	}
	j.print(wire.Stream_STREAM_RESULT, []byte(value))
	g.finish(j, &wire.Exit{HasResult: value != ""})
}

func (g *Guest) interpret(j *job, line string) (value string, raised exception, blocked bool) {
	assigned, called := assignment.FindStringSubmatch(line), invocation.FindStringSubmatch(line)
	switch {
	case line == "" || line == "pass" || strings.HasPrefix(line, "import "):
	case assigned != nil:
		name, expression := assigned[1], assigned[3]
		if assigned[2] == "+" {
			expression = name + " + " + expression
		}
		if value, raised = g.evaluate(expression); raised == "" {
			g.kernel.Variables[name] = value
		}
		return "", raised, false
	case called == nil:
		value, raised = g.evaluate(line)
	case called[1] == "time.sleep":
		duration, _ := seconds(called[2])
		blocked = !g.slept(j, duration)
	case called[1] == "print":
		if value, raised = g.evaluate(called[2]); raised == "" {
			j.print(wire.Stream_STREAM_STDOUT, []byte(strings.Trim(value, "'")+"\n"))
		}
		return "", raised, false
	default:
		raised = exception(strings.TrimPrefix(called[1], "raise ") + ": " + strings.Trim(called[2], "'"))
	}
	return value, raised, blocked
}

func (g *Guest) evaluate(expression string) (sum string, raised exception) {
	for term := range strings.SplitSeq(expression, " + ") {
		value, defined := g.kernel.Variables[term]
		switch {
		case literal.MatchString(term):
			value = term
		case !identifier.MatchString(term):
			return "", "SyntaxError: the stand-in's Python does not know this"
		case !defined:
			return "", exception("NameError: name '" + term + "' is not defined")
		}
		left, leftErr := strconv.Atoi(sum)
		right, rightErr := strconv.Atoi(value)
		switch {
		case sum == "":
			sum = value
		case leftErr == nil && rightErr == nil:
			sum = strconv.Itoa(left + right)
		case sum[0] == '\'' && value[0] == '\'':
			sum = sum[:len(sum)-1] + value[1:]
		default:
			return "", "TypeError: unsupported operand types for +"
		}
	}
	return sum, ""
}
