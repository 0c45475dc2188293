package image

import (
	"archive/tar"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/forkd/forkd/core/base/fsutil"
	"github.com/forkd/forkd/core/base/tarutil"
)

const (
	firecrackerVersion  = "v1.16.1"
	firecrackerPlatform = firecrackerVersion + "-x86_64"
	firecrackerArchive  = "firecracker-" + firecrackerPlatform + ".tgz"
	firecrackerReleases = "https://github.com/firecracker-microvm/firecracker/releases"

	maxChecksumBytes = 64 << 10
	maxArchiveBytes  = 128 << 20
	maxUnpackedBytes = 512 << 20
	maxProgramBytes  = 64 << 20
)

// releasePrograms is in the order of installation: once firecracker is there, all are.
var releasePrograms = []string{"jailer", "firecracker"}

// InstalledFirecracker returns the Firecracker that EnsureFirecracker put in
// dataDir, or "" if there is none.
func InstalledFirecracker(dataDir string) string {
	program := installedPath(dataDir, "firecracker")
	if info, err := os.Stat(program); err != nil || !info.Mode().IsRegular() {
		return ""
	}
	return program
}

func installedPath(dataDir, program string) string {
	return filepath.Join(dataDir, "bin", program+"-"+firecrackerVersion)
}

// EnsureFirecracker returns the path of Firecracker in dataDir. If need be it
// first downloads the release, checks it against the release's checksum file,
// and installs firecracker and jailer. An empty releasesURL means the official
// releases. progress may be nil.
func EnsureFirecracker(ctx context.Context, dataDir, releasesURL string, progress func(string)) (string, error) {
	if program := InstalledFirecracker(dataDir); program != "" {
		return program, nil
	}
	dir := filepath.Join(dataDir, "bin")
	if err := makeDirs(dataDir, dir); err != nil {
		return "", err
	}
	lock, err := fsutil.Lock(ctx, dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if program := InstalledFirecracker(dataDir); program != "" {
		return program, nil
	}
	if err := removeStaged(dir); err != nil {
		return "", err
	}
	if progress != nil {
		progress("Firecracker: downloading " + firecrackerVersion)
	}
	base := strings.TrimRight(cmp.Or(releasesURL, firecrackerReleases), "/")
	if err := installRelease(ctx, dataDir, base+"/download/"+firecrackerVersion+"/"+firecrackerArchive); err != nil {
		return "", fmt.Errorf("could not install Firecracker %s: %w", firecrackerVersion, err)
	}
	return installedPath(dataDir, "firecracker"), nil
}

func installRelease(ctx context.Context, dataDir, archiveURL string) error {
	checksums, err := download(ctx, archiveURL+".sha256.txt", maxChecksumBytes)
	if err != nil {
		return err
	}
	want, err := checksumOf(firecrackerArchive, string(checksums))
	if err != nil {
		return err
	}
	archive, err := download(ctx, archiveURL, maxArchiveBytes)
	if err != nil {
		return err
	}
	if got := sha256.Sum256(archive); !bytes.Equal(got[:], want) {
		return fmt.Errorf("%s has the SHA-256 %x, but its checksum file says %x", firecrackerArchive, got, want)
	}
	programs, err := unpackPrograms(archive)
	if err != nil {
		return fmt.Errorf("%s: %w", firecrackerArchive, err)
	}
	for _, name := range releasePrograms {
		if err := fsutil.WriteFile(installedPath(dataDir, name), programs[name], 0o755); err != nil {
			return err
		}
	}
	return nil
}

// checksumOf finds a file's digest in the output of sha256sum.
func checksumOf(file, checksums string) ([]byte, error) {
	for line := range strings.Lines(checksums) {
		fields := strings.Fields(line)
		if len(fields) != 2 || path.Base(strings.TrimPrefix(fields[1], "*")) != file {
			continue
		}
		if sum, err := hex.DecodeString(fields[0]); err == nil && len(sum) == sha256.Size {
			return sum, nil
		}
	}
	return nil, fmt.Errorf("the release's checksum file has no SHA-256 for %s", file)
}

func unpackPrograms(archive []byte) (map[string][]byte, error) {
	unpacked, err := gzip.NewReader(bytes.NewReader(archive))
	if err != nil {
		return nil, err
	}
	programs := map[string][]byte{}
	err = tarutil.Each(io.LimitReader(unpacked, maxUnpackedBytes), func(header *tar.Header, content io.Reader) (err error) {
		for _, name := range releasePrograms {
			if path.Clean(header.Name) == "release-"+firecrackerPlatform+"/"+name+"-"+firecrackerPlatform && header.Typeflag == tar.TypeReg {
				if programs[name], err = readAtMost(content, maxProgramBytes); err != nil {
					return fmt.Errorf("%s: %w", name, err)
				}
			}
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	for _, name := range releasePrograms {
		if len(programs[name]) == 0 {
			return nil, fmt.Errorf("it holds no %s", name)
		}
	}
	return programs, nil
}
