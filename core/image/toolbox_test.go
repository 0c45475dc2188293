package image

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/ProtonMail/go-crypto/openpgp/packet"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/base/testenv"
)

// signedMirror returns the files of an archive, by their base names, and the key that has signed it.
func signedMirror(t *testing.T, packages map[string][]tarEntry, fields map[string]string) (files map[string][]byte, key string) {
	files, list := map[string][]byte{}, ""
	for name, entries := range packages {
		data := compress(t, "gzip", tarball(t, entries...))
		files[name+".deb"] = fmt.Appendf(nil, "!<arch>\n%-48s%-10d`\nodd\n%-48s%-10d`\n%s", "control.tar", 3, "data.tar.gz", len(data), data)
		list += fmt.Sprintf("Package: %s\n%sFilename: pool/%[1]s.deb\nSHA256: %[3]x\n\n", name, fields[name], sha256.Sum256(files[name+".deb"]))
	}
	files["Packages.xz"] = compress(t, "gzip", []byte(list))
	signer, err := openpgp.NewEntity("Test", "", "", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	require.NoError(t, err)
	var release, public bytes.Buffer
	signing, err := clearsign.Encode(&release, signer.PrivateKey, nil)
	require.NoError(t, err)
	fmt.Fprintf(signing, "SHA256:\n %x 1 %s\n", sha256.Sum256(files["Packages.xz"]), packageList)
	require.NoError(t, signing.Close())
	armoured, err := armor.Encode(&public, openpgp.PublicKeyType, nil)
	require.NoError(t, err)
	require.NoError(t, signer.Serialize(armoured))
	require.NoError(t, armoured.Close())
	files["InRelease"] = release.Bytes()
	return files, public.String()
}

func TestAHostWithoutDebiansToolsFetchesThemAndChecksEachSignature(t *testing.T) {
	testenv.RequireVMs(t)
	if os.Geteuid() != 0 || !canUnshareMounts() {
		t.Skip("it needs a root that may mount")
	}
	program := func(name string, content []byte) tarEntry {
		return tarEntry{tar.Header{Name: name, Mode: 0o755}, content}
	}
	dirs := func(names ...string) (entries []tarEntry) {
		for _, name := range names {
			entries = append(entries, tarEntry{Header: tar.Header{Name: name, Typeflag: tar.TypeDir}})
		}
		return entries
	}
	files, key := signedMirror(t, map[string][]tarEntry{
		"base": dirs("dev", "proc", "sys", "tmp"), "apt": nil, "debian-archive-keyring": nil, "mount": nil, "perl": nil,
		"shell":      append(dirs("bin"), program("bin/busybox", readFile(t, testenv.BusyBox(t))), tarEntry{Header: tar.Header{Name: "bin/sh", Typeflag: tar.TypeSymlink, Linkname: "busybox"}}),
		"kernel":     {fileEntry("tree", kernelTree(t))},
		"unwanted":   {fileEntry("unwanted", nil)},
		"mmdebstrap": append(dirs("bin"), program("bin/mmdebstrap", []byte("#!/bin/sh\n[ -c /dev/null ] && [ ! -e /unwanted ] && exec /bin/busybox cat /tree"))),
	}, map[string]string{
		"base": "Essential: yes\n", "apt": "Pre-Depends: sh:any (>= 1) | unwanted\n", "shell": "Provides: sh\n", "perl": "Depends: apt,\n kernel\n",
	})
	mirror := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { _, _ = w.Write(files[path.Base(r.URL.Path)]) }))
	defer mirror.Close()
	override(t, &debianKeyring, writeTemp(t, nil)) // as good as one that is too old
	store := newStore(t)
	build := func() error {
		_, err := store.EnsureKernel(t.Context(), Options{DebianMirror: mirror.URL})
		return err
	}

	require.ErrorContains(t, build(), "not signed by Debian")
	override(t, &releaseKey, key)
	for name, cause := range map[string]string{"InRelease": "not signed by Debian", "Packages.xz": "Packages.xz does not have the hash", "kernel.deb": "kernel.deb does not have the hash"} {
		files[name][len(files[name])/4] ^= 1
		require.ErrorContains(t, build(), cause)
		assertNothingLeft(t, store)
		files[name][len(files[name])/4] ^= 1
	}
	require.NoError(t, build())
}
