package dockerfile

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/forkd/forkd/core/build/filetree"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
)

// The tests on real VMs compare the results with Docker's own.

func planOf(t *testing.T, b Build) (*plan.Stage, error) {
	context := filetree.New()
	require.NoError(t, context.Add("app.py", 0o644, "pass"))
	return b.Stage(plan.Inputs{Image: func(string) (plan.Config, error) { return plan.Config{}, nil }}, context)
}

func TestADockerfileAsPeopleSaveIt(t *testing.T) {
	const clean = `# syntax=docker/dockerfile:1
ARG VERSION=3
FROM python:${VERSION} AS builder
ENV GREETING="dzień dobry" \
    # a comment in between
    HOME=/srv
WORKDIR $HOME
RUN <<END
echo one
echo two
END
FROM builder
RUN echo a \
  && echo b
CMD ["python", "app.py"]
`
	type outcome struct {
		config plan.Config
		runs   [][]string
	}
	outcomeOf := func(text string) outcome {
		stage, err := planOf(t, Build{Text: text})
		require.NoError(t, err)
		return outcome{stage.Config, [][]string{stage.Parent.Steps[1].Run.Args, stage.Steps[0].Run.Args}}
	}
	want := outcomeOf(clean)
	require.Equal(t, [][]string{{"/bin/sh", "-c", "echo one\necho two\n"}, {"/bin/sh", "-c", "echo a   && echo b"}}, want.runs)
	require.Contains(t, want.config.Env, "GREETING=dzień dobry")

	windows := strings.ReplaceAll(clean, "\n", "\r\n")
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(windows)
	require.NoError(t, err)
	for form, text := range map[string]string{
		"CRLF": windows, "a byte-order mark": "\ufeff" + windows, "UTF-16": wide, "no last newline": strings.TrimSpace(clean),
		"lower case":                regexp.MustCompile(`(?m)^(ARG|FROM|ENV|WORKDIR|RUN|CMD) | AS `).ReplaceAllStringFunc(clean, strings.ToLower),
		"a space after a backslash": strings.ReplaceAll(clean, "\\\n", "\\ \n"),
	} {
		assert.Equal(t, want, outcomeOf(text), form)
	}
}

func TestWhatCannotBeBuiltIsRefusedWithItsLine(t *testing.T) {
	for line, cause := range map[string]string{
		"RUNN true":                         "unknown instruction: RUNN",
		"ONBUILD RUN true":                  "ONBUILD is not supported",
		"RUN --network=none true":           "--network=none is not supported",
		"RUN --mount=type=ssh true":         "the type ssh is not supported",
		"RUN --mount=type=cache true":       "needs a target",
		"RUN <<END":                         "unterminated heredoc",
		"COPY --parents app.py /":           "--parents is not supported",
		"COPY absent.py /":                  `"absent.py" is not found`,
		"COPY ../../etc/passwd /":           "is not found",
		"COPY --chmod=rwx app.py /":         "--chmod=rwx",
		"COPY --from=7 a /":                 "names no stage",
		"COPY https://example.com/a /":      "use ADD",
		"ADD https://example.com/a.git /":   "git repository",
		"ADD --checksum=md5:0 app.py /":     "--checksum",
		"EXPOSE http":                       "EXPOSE",
		"FROM --platform=linux/arm64 other": "guests are linux/amd64",
		"FROM $UNSET":                       "give its ARG a value",
		`ENV A="${B:?give B}"`:              "give B",
	} {
		_, err := planOf(t, Build{Name: "ci/Dockerfile", Text: "FROM base\n\n" + line + "\n"})
		assert.ErrorIs(t, err, errdefs.Invalid, line)
		assert.ErrorContains(t, err, "ci/Dockerfile, line 3: ", line)
		assert.ErrorContains(t, err, cause, line)
	}
	for text, cause := range map[string]string{
		"":                                    "Dockerfile",
		"ARG A":                               "it has no FROM",
		"# syntax=other/frontend\nFROM a":     "line 1: the syntax",
		"FROM a AS one\nCOPY --from=one / /":  "depends on itself",
		"FROM a\nONBUILD RUN true\nFROM used": "line 2: ONBUILD",
		"FROM a\nENV A=aaaaaaaa\n" + strings.Repeat("ENV A=$A$A\n", 40): "over the limit of 1 MiB",
	} {
		_, err := planOf(t, Build{Text: text})
		assert.ErrorContains(t, err, cause)
	}
}

func TestOnlyTheStagesThatTheTargetNeedsArePlanned(t *testing.T) {
	const text = "FROM tools AS tools\nFROM unused\nFROM base AS app\nCOPY --from=tools /bin/ /bin/\nCOPY --from=extra /a /\nFROM later"
	target, err := planOf(t, Build{Text: text, Target: "APP"})
	require.NoError(t, err)
	assert.Equal(t, []string{"tools", "extra", "base"}, (&plan.Plan{Target: target}).Images())
	_, err = planOf(t, Build{Text: text, Target: "absent"})
	assert.ErrorContains(t, err, `no stage "absent"`)
}
