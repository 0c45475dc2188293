package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/host"
	"github.com/forkd/forkd/core/base/testenv"
)

// stageHost takes the assets, both sets of programs and Firecracker.
const stageHost = `set -e
root=$PWD/../../..
cp testdata/stock-host.sh "$0"
cd "$0"
mkdir -p old/bin new/bin
cp -rL "$1/assets" "$1/blobs" .
cp "$2/forkd" "$2/forkd-agent" old/bin
cp -r "$2/../configs" old
cp "$3/forkd" "$3/forkd-agent" new/bin
cp -r "$root/configs" new
cp "$4" firecracker
sed -n '/^...python$/,/^...$/p' "$root/README.md" | sed '1d;$d' >README.py
FORKD_CLIENT_ONLY=1 "$FORKD_TEST_WHEELHOUSE/../bin/pip" install --quiet --no-index --find-links "$FORKD_TEST_WHEELHOUSE" --target python "$root"
"$root/.ci/firecracker-release" . "$4"
chmod -R a+rX .`

// shellBlock is the first block of shell commands below a heading.
var shellBlock = regexp.MustCompile("(?m)^#+ (.*)\n(?:[^#`\n].*\n|`[^`].*\n|\n)*```sh\n([^`]*)```")

func onAStockHost(t *testing.T, scenario string) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	firecracker, err := host.FindProgram(os.Getenv("FORKD_FIRECRACKER"), "firecracker")
	if err != nil {
		t.Skip("!!! SKIPPING THE STOCK HOST: no firecracker on PATH, and FORKD_FIRECRACKER is not set !!!")
	}
	stage, err := os.MkdirTemp("/var/tmp", "forkd-host-") // systemd may empty /tmp
	require.NoError(t, err)
	defer os.RemoveAll(stage)
	require.NoError(t, os.Mkdir(stage+"/docs", 0o755))
	for _, guide := range []string{"install", "server"} {
		page, err := os.ReadFile("../../../docs/guides/" + guide + ".md")
		require.NoError(t, err)
		for _, block := range shellBlock.FindAllSubmatch(page, -1) {
			require.NoError(t, os.WriteFile(filepath.Join(stage, "docs", string(block[1])), block[2], 0o644))
		}
	}
	output, err := exec.Command("sh", "-c", stageHost, stage, testenv.Assets(), os.Getenv("FORKD_TEST_RELEASE"), testenv.Program(""), firecracker).CombinedOutput()
	require.NoError(t, err, "%s", output)

	lab := exec.Command("timeout", "25m", testenv.Program("forkd-lab"), "--data-dir", testenv.Assets(), "--root", testenv.HostImage(t), "--share", stage, "--", "sh", "stock-host.sh", scenario)
	lab.Dir, lab.Env, lab.Stdout, lab.Stderr = stage, []string{"PATH=" + os.Getenv("PATH"), "FORKD_DNS=none"}, t.Output(), t.Output()
	require.NoError(t, lab.Run())
}

func TestTheServiceOnAStockHost(t *testing.T) { onAStockHost(t, "as_a_service") }

func TestAPlainUserOnAStockHost(t *testing.T) { onAStockHost(t, "as_a_plain_user") }

func TestWhatWasSetUpWithoutDebiansToolsRuns(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	d, bare := &daemon{dir: t.TempDir()}, testenv.BareAssets(t)
	require.NoError(t, exec.Command("cp", "-rs", bare+"/assets", bare+"/blobs", d.dir).Run())
	d.ok(t, "setup")
	require.NoError(t, d.serve())
	defer func() { require.NoError(t, d.finish()) }()
	b := d.one(t)
	require.Equal(t, "21", b.eval(t, "int(np.arange(7).sum())"))
	require.Equal(t, "user\nroot", b.sh(t, "stat -c %U /home/user; su user -c 'sudo id -un'; dpkg --audit"))
}
