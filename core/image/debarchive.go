package image

import (
	"archive/tar"
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	_ "embed"
	"errors"
	"fmt"
	"io"
	"maps"
	"net/textproto"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"

	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/errdefs"
)

// releaseKey is Debian's stable release key for debianSuite, 4D64FEC119C2029067D6E791F8D2585B8783D481. It expires in January 2031.
//
//go:embed bookworm-release.asc
var releaseKey string

const (
	packageList                     = "main/binary-amd64/Packages.xz"
	maxReleaseBytes                 = 4 << 20
	maxDownloadBytes, maxPlainBytes = 64 << 20, 256 << 20
)

// debArchive reads a Debian archive on a host that has no apt. The key vouches for the release file,
// that for the list of packages, and the list for each package.
type debArchive struct {
	mirror string
	// packages are by name, and by each name that only a Provides has.
	packages map[string]textproto.MIMEHeader
}

func openDebArchive(ctx context.Context, mirror string) (*debArchive, error) {
	a, suite := &debArchive{mirror: strings.TrimRight(mirror, "/")}, "dists/"+debianSuite+"/"
	signed, err := download(ctx, a.mirror+"/"+suite+"InRelease", maxReleaseBytes)
	if err != nil {
		return nil, err
	}
	release, err := verifyRelease(signed)
	if err != nil {
		return nil, errdefs.Unavailable.Errorf("the mirror's %sInRelease is not signed by Debian: %w", suite, err)
	}
	listed := regexp.MustCompile(`(?m)^ ([0-9a-f]{64}) +\d+ ` + regexp.QuoteMeta(packageList) + `$`).FindSubmatch(release)
	if listed == nil {
		return nil, errdefs.Unavailable.Errorf("the mirror's %sInRelease does not list %s", suite, packageList)
	}
	list, err := a.fetch(ctx, suite+packageList, string(listed[1]))
	if err == nil {
		list, err = decompress(list, maxPlainBytes)
	}
	if err != nil {
		return nil, err
	}
	a.packages, err = readPackageList(list)
	return a, err
}

func verifyRelease(signed []byte) ([]byte, error) {
	keys, err := openpgp.ReadArmoredKeyRing(strings.NewReader(releaseKey))
	block, _ := clearsign.Decode(signed)
	if err != nil || block == nil {
		return nil, errors.Join(err, errors.New("it has no signature"))
	}
	_, err = block.VerifySignature(keys, nil)
	return block.Plaintext, err
}

// hasReleaseKey reports whether a keyring is recent enough for debianSuite.
func hasReleaseKey(file string) bool {
	content, _ := os.ReadFile(file)
	keyring, _ := openpgp.ReadKeyRing(bytes.NewReader(content))
	wanted, err := openpgp.ReadArmoredKeyRing(strings.NewReader(releaseKey))
	return err == nil && len(keyring.KeysById(wanted[0].PrimaryKey.KeyId)) > 0
}

func (a *debArchive) fetch(ctx context.Context, name, sum string) ([]byte, error) {
	data, err := download(ctx, a.mirror+"/"+name, maxDownloadBytes)
	if err == nil && fmt.Sprintf("%x", sha256.Sum256(data)) != sum {
		return nil, errdefs.Unavailable.Errorf("the mirror's %s does not have the hash that Debian has signed", name)
	}
	return data, err
}

func readPackageList(list []byte) (map[string]textproto.MIMEHeader, error) {
	packages := map[string]textproto.MIMEHeader{}
	for stanzas := textproto.NewReader(bufio.NewReader(bytes.NewReader(list))); ; {
		fields, err := stanzas.ReadMIMEHeader()
		if len(fields) > 0 {
			packages[fields.Get("Package")] = fields
		}
		for _, name := range relations(fields.Get("Provides")) {
			if packages[name] == nil {
				packages[name] = fields
			}
		}
		if errors.Is(err, io.EOF) {
			return packages, nil
		} else if err != nil {
			return nil, fmt.Errorf("reading %s: %w", packageList, err)
		}
	}
}

var firstName = regexp.MustCompile(`(?:^|,)\s*([a-z0-9][a-z0-9.+-]*)`)

// relations returns the first alternative of each, without its version.
func relations(field string) (names []string) {
	for _, found := range firstName.FindAllStringSubmatch(field, -1) {
		names = append(names, found[1])
	}
	return names
}

// closure returns the essential packages, those named, and all that they depend on.
func (a *debArchive) closure(names ...string) ([]string, error) {
	for name, fields := range a.packages {
		if fields.Get("Essential") == "yes" {
			names = append(names, name)
		}
	}
	found := map[string]bool{}
	for ; len(names) > 0; names = names[1:] {
		fields := a.packages[names[0]]
		if fields == nil {
			return nil, errdefs.Unavailable.Errorf("the mirror has no package %s", names[0])
		} else if name := fields.Get("Package"); !found[name] {
			found[name], names = true, append(names, relations(fields.Get("Pre-Depends")+","+fields.Get("Depends"))...)
		}
	}
	return slices.Sorted(maps.Keys(found)), nil
}

var documentation = regexp.MustCompile(`^usr/share/(doc|info|locale|man)/`)

// extract unpacks a package's files, and runs none of its scripts.
func (a *debArchive) extract(ctx context.Context, name string, root *os.Root) error {
	deb, err := a.fetch(ctx, a.packages[name].Get("Filename"), a.packages[name].Get("SHA256"))
	if err != nil {
		return err
	}
	files, err := decompress(dataMember(deb), maxPlainBytes)
	if err != nil {
		return fmt.Errorf("the package %s: %w", name, err)
	}
	return tarutil.Each(bytes.NewReader(files), func(header *tar.Header, content io.Reader) error {
		switch name := path.Clean(header.Name); {
		case documentation.MatchString(name):
			return nil
		case header.Typeflag == tar.TypeDir:
			return root.MkdirAll(name, 0o755)
		case header.Typeflag == tar.TypeSymlink:
			return root.Symlink(header.Linkname, name)
		case header.Typeflag == tar.TypeLink:
			return root.Link(path.Clean(header.Linkname), name)
		default:
			data, _ := io.ReadAll(content)
			return root.WriteFile(name, data, header.FileInfo().Mode().Perm())
		}
	})
}

// dataMember finds the tar of a package's files in its ar archive.
func dataMember(deb []byte) []byte {
	const headerSize, sizeAt, sizeEnd = 60, 48, 58
	for rest := bytes.TrimPrefix(deb, []byte("!<arch>\n")); len(rest) >= headerSize; {
		size, err := strconv.Atoi(strings.TrimSpace(string(rest[sizeAt:sizeEnd])))
		if err != nil || size < 0 || size > len(rest)-headerSize {
			break
		} else if bytes.HasPrefix(rest, []byte("data.tar")) {
			return rest[headerSize:][:size]
		}
		rest = rest[min(len(rest), headerSize+size+size%2):]
	}
	return nil
}
