package changes

import (
	"context"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
	"github.com/forkd/forkd/core/guest/agent/tree"
	"github.com/forkd/forkd/core/guest/wire"
)

// directory is a real one, served by the agent's own code.
type directory struct {
	*testing.T
	dir string
}

func newDir(t *testing.T, script string) directory {
	f := directory{t, filepath.Join(t.TempDir(), "directory")}
	require.NoError(t, os.Mkdir(f.dir, 0o755))
	f.sh(script)
	return f
}

func (f directory) sh(script string) string {
	cmd := exec.Command("sh", "-ec", "umask 022\n"+script)
	cmd.Dir, cmd.Env = f.dir, append(os.Environ(), "GIT_CONFIG_GLOBAL=/dev/null")
	output, err := cmd.CombinedOutput()
	require.NoError(f, err, "%s\n%s", script, output)
	return string(output)
}

func (f directory) fork(script string) directory {
	return newDir(f.T, "cp -a '"+f.dir+"/.' .\n"+script)
}

func (f directory) tree() guest.Tree {
	return func(ctx context.Context, op *wire.FileOp, input io.Reader, output io.Writer) error {
		return tree.Disk{Staging: filepath.Dir(f.dir)}.Do(ctx, f.dir, op, input, output)
	}
}

// state has every name with its mode and content.
func (f directory) state() map[string]string {
	state := map[string]string{}
	require.NoError(f, filepath.Walk(filepath.Dir(f.dir), func(name string, info fs.FileInfo, err error) error {
		content, _ := os.Readlink(name)
		if info.Mode().IsRegular() {
			data, _ := os.ReadFile(name)
			content = string(data)
		}
		if name != filepath.Dir(f.dir) {
			state[strings.TrimPrefix(name, f.dir)] = fmt.Sprint(info.Mode(), " ", content)
		}
		return err
	}))
	return state
}

func (f directory) since(base directory, exclude ...string) *Comparison {
	c, err := Compare(f.Context(), Sides{Old: base.tree(), New: f.tree(), Exclude: exclude})
	require.NoError(f, err)
	return c
}

func (f directory) plan(base, theirs directory) *Merge {
	m, err := theirs.since(base).Merge(f.Context(), f.tree())
	require.NoError(f, err)
	return m
}

// scramble returns steps on few names, so that two lists often meet.
func scramble(random *rand.Rand, steps int) (script string) {
	for range steps {
		name := []string{"a", "b", "d/a", "d/e", "d/e/f", "'d/sp ace'", `"$(printf 'q\"\377')"`, "d"}[random.IntN(8)]
		replace := "rm -rf " + name + "; mkdir -p \"$(dirname " + name + ")\" && "
		isFile := "test -f " + name + " -a ! -L " + name + " && "
		script += "{ " + []string{
			replace + "seq 30 >" + name, replace + "seq 30 >" + name, replace + ": >" + name, replace + "mkdir " + name, "rm -rf " + name,
			replace + fmt.Sprintf(`printf '\0\377%d' >`, random.IntN(3)) + name, replace + `printf 'caf\351' >` + name,
			replace + fmt.Sprintf("ln -s nowhere%d ", random.IntN(2)) + name, isFile + "chmod +x " + name, isFile + "printf end >>" + name,
			isFile + fmt.Sprintf("sed -i %ds/^/x%d/ ", 1+random.IntN(30), random.IntN(9)) + name,
		}[random.IntN(11)] + "; } 2>/dev/null || :\n"
	}
	return script
}

func TestAMergeIsWholeOrChangesNothing(t *testing.T) {
	refused := 0
	for seed := range uint64(120) {
		random := rand.New(rand.NewPCG(seed, 0))
		base := newDir(t, scramble(random, 8))
		theirs, ours, untouched := base.fork(scramble(random, 4)), base.fork(scramble(random, 3)), base.fork("")
		require.NoError(t, untouched.plan(base, theirs).Apply(t.Context()), "seed %d", seed)
		require.Equal(t, theirs.state(), untouched.state(), "seed %d", seed)

		before, m := ours.state(), ours.plan(base, theirs)
		if len(m.Conflicts) > 0 {
			refused++
			require.ErrorIs(t, m.Apply(t.Context()), errdefs.Conflict)
			require.Equal(t, before, ours.state(), "seed %d", seed)
			continue
		}
		require.NoError(t, m.Apply(t.Context()), "seed %d", seed)
		after, old, others := ours.state(), base.state(), theirs.state()
		for _, state := range []map[string]string{before, old, others, after} {
			for name := range state {
				if strings.HasPrefix(after[name], "d") || strings.HasPrefix(before[name], "d") {
					continue
				} else if others[name] == old[name] {
					require.Equal(t, before[name], after[name], "seed %d: %q", seed, name)
				} else if before[name] == old[name] {
					require.Equal(t, others[name], after[name], "seed %d: %q", seed, name)
				}
			}
		}
		require.Empty(t, ours.plan(base, theirs).Changes, "seed %d: a second merge", seed)
	}
	require.InDelta(t, 60, refused, 40)
}

func TestPatchesSuitGitApply(t *testing.T) {
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 1))
		base := newDir(t, scramble(random, 8))
		changed := base.fork(scramble(random, 5))
		changes, err := changed.since(base).Diff(t.Context())
		require.NoError(t, err)
		var patch []byte
		for _, change := range changes {
			patch = append(patch, change.Patch...)
		}
		file := filepath.Join(t.TempDir(), "patch")
		require.NoError(t, os.WriteFile(file, patch, 0o600))
		const dropEmpty = "find . -mindepth 1 -type d -empty -delete\n" // git has no such directories
		base.sh(dropEmpty + "git apply --allow-empty " + file + "\n" + dropEmpty)
		changed.sh(dropEmpty)
		require.Equal(t, changed.state(), base.state(), "seed %d\n%s", seed, patch)
	}
}

func TestAMergeThatMeetsAWriterIsTakenBack(t *testing.T) {
	base := newDir(t, "mkdir -m 750 old; seq 3 >old/a; seq 9 >text; seq 4 >mode; seq 5 >z")
	for _, writer := range []string{"ours", "theirs"} {
		sides := map[string]directory{"ours": base.fork("sed -i 1d text"), "theirs": base.fork("rm -r old; mkdir new; seq 2 >new/a; echo >>text; chmod 700 mode; echo >>z")}
		m := sides["ours"].plan(base, sides["theirs"])
		sides[writer].sh("echo late >z")
		before := sides["ours"].state()
		require.ErrorContains(t, m.Apply(t.Context()), "changed")
		require.Equal(t, before, sides["ours"].state())
	}
}

func TestBothSidesChangesAreKeptOrNamed(t *testing.T) {
	base := newDir(t, `seq 9 >text; seq 3 >gone; printf '\0' >binary; ln -s a link; mkdir dir; seq 3 >dir/a`)
	ours, theirs := base.fork("sed -i 1d text; chmod 600 text; seq 2 >dir/ours"), base.fork("sed -i 9d text; rm -r dir")
	require.NoError(t, ours.plan(base, theirs).Apply(t.Context()))
	require.Equal(t, "2\n3\n4\n5\n6\n7\n8\n600\nours\n", ours.sh("cat text; stat -c %a text; ls dir"))

	ours = base.fork("sed -i 4d text; rm gone; echo 1 >>binary; ln -sf b link; echo 1 >new; rm -r dir; ln -s /tmp dir")
	theirs = base.fork("sed -i 5d text; echo >>gone; echo 2 >>binary; ln -sf c link; echo 2 >new; echo >dir/new")
	require.Equal(t, []Conflict{
		{"binary", "it is binary, and was changed on both sides"}, {"dir", "it is a directory there, with changes, and no directory here"},
		{"gone", "it was deleted here and changed there"}, {"link", "the link was changed on both sides"},
		{"new", "it was added on both sides, with different content"}, {"text", "both sides changed it at line 4"},
	}, ours.plan(base, theirs).Conflicts)
}

func TestWhatGitIgnoresIsSkipped(t *testing.T) {
	for _, index := range []string{"git init -q", "git init -q; git config index.version 4", "git init -q --object-format=sha256"} {
		base := newDir(t, index+`
printf '\357\273\277*.log\r\n!keep.log\r\nbuild/\n/top  \n\\#hash\n# note\n{a,b}\nlib/**\n!lib/kept\n**/deep/x[[:digit:]]' >.gitignore
mkdir -p sub/deep build lib; echo '*.tmp' >sub/.gitignore; echo local >>.git/info/exclude
touch build/tracked tracked.log; git add -A; git add -f build/tracked tracked.log`)
		changed := base.fork(`for name in a.log keep.log sub/b.log build/new build/tracked tracked.log top sub/top '#hash' a '{a,b}' lib/x lib/kept \
sub/deep/x1 sub/deep/xy sub/a.tmp a.tmp local sub/build .git/new; do echo new >$name; done`)
		require.Equal(t, strings.Fields(changed.sh("git ls-files -mo --exclude-standard | LC_ALL=C sort")), changed.since(base).names)
		require.Equal(t, []string{"a", "keep.log"}, changed.since(base, "sub", "*.tmp", "/lib/", "tracked*", "!.git").names)
		require.Equal(t, []string{"build", "deep/xy", "top"}, directory{t, changed.dir + "/sub"}.since(directory{t, base.dir + "/sub"}).names)
	}
	require.ErrorContains(t, CheckPatterns([]string{"a["}), "not a pattern")
}

// mapped maps a file for writing, closes it, and dirties its page, after which writes move none of its times.
func (f directory) mapped(name string) []byte {
	file, err := os.OpenFile(filepath.Join(f.dir, name), os.O_RDWR, 0)
	require.NoError(f, err)
	defer file.Close()
	data, err := syscall.Mmap(int(file.Fd()), 0, 4, syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_SHARED)
	require.NoError(f, err)
	f.Cleanup(func() { require.NoError(f, syscall.Munmap(data)) })
	copy(data, string(data))
	return data
}

func TestAMergeNoticesAWriteThatMovesNoTime(t *testing.T) {
	base := newDir(t, "printf base >a; printf base >z")
	theirs := base.fork("printf longer >a; chmod 600 a; printf next >z")
	for _, write := range []func(directory, []byte){
		func(_ directory, data []byte) { copy(data, "late") },
		func(ours directory, _ []byte) { ours.sh("touch -r z time; printf late >z; touch -r time z; rm time") },
	} {
		ours := base.fork("")
		ours.mapped("a") // so that there is an edit in place to take back
		data, m := ours.mapped("z"), ours.plan(base, theirs)
		write(ours, data)
		before := ours.state()
		require.ErrorContains(t, m.Apply(t.Context()), "changed meanwhile")
		require.Equal(t, before, ours.state())
	}
}

func TestAFilesWritersWriteOnAfterAMerge(t *testing.T) {
	base := newDir(t, "printf base >mapped; echo 1 >log")
	ours := base.fork("")
	data := ours.mapped("mapped")
	log, err := os.OpenFile(ours.dir+"/log", os.O_WRONLY|os.O_APPEND, 0)
	require.NoError(t, err)
	defer log.Close()
	require.NoError(t, ours.plan(base, base.fork("printf next >mapped; echo 2 >>log")).Apply(t.Context()))
	data[0] = 't'
	_, err = log.WriteString("3\n")
	require.NoError(t, err)
	require.Equal(t, "text1\n2\n3\n", ours.sh("cat mapped log"))
}
