package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/base/testenv"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/image/oci/ocitest"
)

// debianMirror serves signed suites that have the packages, each with what it depends on. It returns its URL and its key.
func debianMirror(t *testing.T, packages map[string]string) (url, keyring string) {
	files, index := map[string][]byte{}, ""
	for name, depends := range packages {
		control := fmt.Sprintf("Package: %s\nVersion: 1.0\nArchitecture: all\nMaintainer: Test <test@example.org>\nDepends: %s\nDescription: a test\n", name, depends)
		tree := writeFiles(t, map[string]string{"DEBIAN/control": control, "usr/share/tiny/" + name: name + "\n"})
		output, err := exec.Command("dpkg-deb", "-Zgzip", "--root-owner-group", "--build", tree, tree+".deb").CombinedOutput()
		require.NoError(t, err, "%s", output)
		deb, err := os.ReadFile(tree + ".deb")
		require.NoError(t, err)
		files[name+".deb"] = deb
		index += fmt.Sprintf("%sFilename: pool/%s.deb\nSize: %d\nSHA256: %x\n\n", control, name, len(deb), sha256.Sum256(deb))
	}
	signer, err := openpgp.NewEntity("Test", "", "test@example.org", nil)
	require.NoError(t, err)
	var release, key bytes.Buffer
	signed, err := clearsign.Encode(&release, signer.PrivateKey, nil)
	require.NoError(t, err)
	fmt.Fprintf(signed, "Date: Sat, 01 Jan 2022 00:00:00 UTC\nSHA256:\n %x %d main/binary-amd64/Packages\n", sha256.Sum256([]byte(index)), len(index))
	require.NoError(t, signed.Close())
	require.NoError(t, signer.Serialize(&key))
	files["Packages"], files["InRelease"] = []byte(index), append(release.Bytes(), '\n')

	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if content, ok := files[path.Base(r.URL.Path)]; ok {
			_, _ = w.Write(content)
		} else {
			http.NotFound(w, r)
		}
	}))
	t.Cleanup(server.Close)
	return server.URL + "/debian", key.String()
}

func TestPackagesOnAnotherBaseComeFromTheHost(t *testing.T) {
	testenv.Slow(t)
	testenv.NotInLab(t)
	// The mirror has no bash, so that must be found among what the guest has.
	mirror, keyring := debianMirror(t, map[string]string{"tiny-tool": "tiny-library, bash", "tiny-library": "bash", "tiny-other": "bash"})
	d := newDaemon(t, "FORKD_DEBIAN_MIRROR="+mirror)
	build := func(request api.SnapshotRequest) error {
		_, err := d.CreateSnapshot(within(t), request)
		return err
	}
	upload := func(archive []byte) string {
		id, err := d.Upload(within(t), bytes.NewReader(archive))
		require.NoError(t, err)
		return id
	}
	require.ErrorContains(t, build(api.SnapshotRequest{Tag: "tools", From: "python", Packages: []string{"tiny-tool"}}), "NO_PUBKEY")

	trust := api.Copy{Upload: upload(ocitest.Tar(t, ocitest.File("debian-archive-keyring.gpg", keyring))), To: "/usr/share/keyrings"}
	require.NoError(t, build(api.SnapshotRequest{Tag: "trusting", From: "python", Copy: []api.Copy{trust}}))
	err := build(api.SnapshotRequest{Tag: "tools", From: "trusting", Packages: []string{"tiny.+"}})
	require.ErrorIs(t, err, errdefs.Invalid)
	require.ErrorContains(t, err, "Unable to locate package")

	require.NoError(t, build(api.SnapshotRequest{Tag: "tools", From: "trusting", Packages: []string{"tiny-tool"}}))
	installed := d.childOf(t, "tools").sh(t, "cat /usr/share/tiny/*; dpkg-query -Wf '${Status}' tiny-tool; test ! -e /var/cache/forkd-packages")
	require.Equal(t, "tiny-library\ntiny-tool\ninstall ok installed", installed)

	alpine := ocitest.Image(t, v1.Config{}, layerOf(t, ocitest.File("etc/os-release", "ID=alpine\nPRETTY_NAME=\"Alpine Linux v3.20\"\n")))
	result := d.forkd("from-image", ocitest.Save(t, map[string]v1.Image{"alpine": alpine}), "--tag", "alpine", "--extra", "jq")
	require.Equal(t, 1, result.status)
	require.Contains(t, result.stderr, `needs a release of Debian or Ubuntu, and the base is "Alpine Linux v3.20"`)
}
