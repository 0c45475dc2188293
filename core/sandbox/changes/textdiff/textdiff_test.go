package textdiff

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// versions makes a base and two descendants. One line in `repeats` is one that code has again and again, and with 0 none is.
func versions(random *rand.Rand, repeats int) (base, ours, theirs string) {
	ending := []string{"\n", "\n", "\r\n"}[random.IntN(3)]
	lines := func(most int) (made []string) {
		for range random.IntN(most + 1) {
			line := fmt.Sprint("line ", random.Uint32())
			if repeats > 0 && random.IntN(repeats) == 0 {
				line = []string{"", "}", "return nil"}[random.IntN(3)]
			}
			made = append(made, line+ending)
		}
		return made
	}
	edit := func(old []string) []string {
		for range random.IntN(3) {
			at := random.IntN(len(old) + 1)
			old = slices.Concat(old[:at], lines(3), old[min(at+random.IntN(3), len(old)):])
		}
		return old
	}
	join := func(lines []string) string {
		if random.IntN(8) == 0 {
			return strings.TrimSuffix(strings.Join(lines, ""), ending)
		}
		return strings.Join(lines, "")
	}
	old := lines(40)
	both := old
	if random.IntN(3) == 0 {
		both = edit(old)
	}
	return join(old), join(edit(both)), join(edit(both))
}

func mergeByGit(t *testing.T, dir, base, ours, theirs string) (merged string, clean bool) {
	for name, content := range map[string]string{"base": base, "ours": ours, "theirs": theirs} {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o600))
	}
	cmd := exec.Command("git", "merge-file", "-p", "ours", "base", "theirs")
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null")
	output, err := cmd.Output()
	require.Contains(t, []int{0, 1, 2, 3, 4, 5, 6}, cmd.ProcessState.ExitCode(), err)
	if err != nil {
		return "", false
	}
	return string(output), true
}

func TestMergeAgreesWithGit(t *testing.T) {
	dir := t.TempDir()
	for _, repeats := range []int{0, 4} {
		outcomes := map[bool]int{}
		for seed := range uint64(400) {
			base, ours, theirs := versions(rand.New(rand.NewPCG(seed, 0)), repeats)
			want, clean := mergeByGit(t, dir, base, ours, theirs)
			merged, conflicts := Merge(base, ours, theirs)
			require.Equal(t, []any{want, clean}, []any{merged, conflicts == nil}, "seed %d: %q %q %q", seed, base, ours, theirs)
			outcomes[clean]++
		}
		require.Greater(t, min(outcomes[true], outcomes[false]), 50)
	}
}

func TestHunksAreSoundAlsoPastTheSearchLimit(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		lines := func() []string {
			made := make([]string, random.IntN(12))
			if seed < 5 {
				made = make([]string, random.IntN(10*maxEdits))
			}
			for i := range made {
				made[i] = fmt.Sprint(random.IntN(3))
			}
			return made
		}
		before, after := lines(), lines()
		patched, at := []string{}, 0
		for _, h := range hunksOf(before, after) {
			patched, at = append(append(patched, before[at:h.oldStart]...), after[h.newStart:h.newEnd]...), h.oldEnd
		}
		require.Equal(t, after, append(patched, before[at:]...), "seed %d", seed)
	}
}

func TestConflictsAreNamedByLine(t *testing.T) {
	_, conflicts := Merge("a\nb\nc\nd\n", "new\na\nb\nours\nd\n", "a\nb\ntheirs\nd\n")
	require.Equal(t, []int{4}, conflicts)
	require.Equal(t, "@@ -1,2 +1,2 @@\n a\n-b\n+b\n\\ No newline at end of file\n", Unified("a\nb\n", "a\nb"))
}
