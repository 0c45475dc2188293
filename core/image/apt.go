package image

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/forkd/forkd/core/errdefs"
)

var suiteShape = regexp.MustCompile(`^[a-z]{2,32}$`)

// System is a guest's Debian or Ubuntu, as its own files describe it.
type System struct {
	// ID and Suite are as in "debian" and "bookworm".
	ID, Suite string
	// Status is dpkg's list of what is installed.
	Status []byte
	// Keyring has the keys that the guest trusts for its archive. They vouch for nothing on the host.
	Keyring []byte
}

// IdentifySystem reads an /etc/os-release, and refuses a system whose packages forkd cannot fetch.
func IdentifySystem(osRelease string) (System, error) {
	fields := map[string]string{}
	for line := range strings.Lines(osRelease) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), "=")
		fields[name] = strings.Trim(value, `"'`)
	}
	system := System{ID: fields["ID"], Suite: fields["VERSION_CODENAME"]}
	if (system.ID != "debian" && system.ID != "ubuntu") || !suiteShape.MatchString(system.Suite) {
		return System{}, errdefs.Unsupported.Errorf("packages needs a release of Debian or Ubuntu, and the base is %.80q: install them with a command in run",
			cmp.Or(fields["PRETTY_NAME"], fields["ID"], "a system without /etc/os-release"))
	}
	return system, nil
}

// KeyringPath is where the guest keeps the keys of its archive.
func (s System) KeyringPath() string { return "/usr/share/keyrings/" + s.ID + "-archive-keyring.gpg" }

// sources are forkd's choice: a guest's own list could name any address or file of the host.
func (s System) sources(tools toolbox, debianMirror string) (sources []string, err error) {
	archive := debianMirror
	if archive == "" || s.ID != "debian" {
		if archive, err = tools.defaultArchive(s.ID); err != nil {
			return nil, err
		}
	}
	if s.ID == "debian" {
		return aptSources(archive, s.Suite)
	}
	for _, pocket := range []string{"", "-updates", "-security"} {
		sources = append(sources, fmt.Sprintf("deb %s %s%s main universe", archive, s.Suite, pocket))
	}
	return sources, nil
}

// FetchPackages downloads the .deb files that a system lacks to have the
// packages, whose names the caller has checked. The files last until use returns.
func (s *Store) FetchPackages(ctx context.Context, opts Options, system System, packages []string, use func(debs fs.FS) error) error {
	return s.withToolbox(ctx, opts, func(tools toolbox) error {
		if err := tools.fetchPackages(ctx, opts, system, packages); err != nil {
			return err
		}
		root, _ := tools.scratch()
		return use(os.DirFS(filepath.Join(root, "var/cache/apt/archives")))
	})
}

func (t toolbox) fetchPackages(ctx context.Context, opts Options, system System, packages []string) error {
	sources, err := system.sources(t, opts.DebianMirror)
	if err != nil {
		return err
	}
	root, inside := t.scratch()
	if err := prepareApt(root, inside, system, sources); err != nil {
		return err
	}
	for _, args := range [][]string{
		{"update", "--error-on=any"},
		append([]string{"install", "--download-only", "--yes", "--no-install-recommends", "--no-remove", "--"}, packages...),
	} {
		log := &buildLog{report: opts.report}
		cmd := t.command([]string{"APT_CONFIG=" + filepath.Join(inside, "apt.conf")}, "apt-get", append([]string{"--quiet"}, args...)...)
		cmd.Stderr = log
		runErr, readErr := runPiped(ctx, cmd, func(output io.Reader) error { return reportLines(output, opts) })
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if err := errors.Join(runErr, readErr); err != nil {
			return log.class().Errorf("could not fetch the packages for %s %s: apt-get %s: %w\n%s", system.ID, system.Suite, args[0], err, log.cause())
		}
	}
	return nil
}

func reportLines(output io.Reader, opts Options) error {
	lines := bufio.NewScanner(output)
	for lines.Scan() {
		opts.report(lines.Text())
	}
	return lines.Err()
}

// prepareApt gives apt a root of its own, so that it reads none of the host's settings and changes none of its state.
func prepareApt(root, inside string, system System, sources []string) error {
	for _, dir := range []string{
		"etc/apt/apt.conf.d", "etc/apt/preferences.d", "etc/apt/trusted.gpg.d", "var/lib/dpkg", "var/lib/apt/lists/partial", "var/cache/apt/archives/partial",
	} {
		if err := os.MkdirAll(filepath.Join(root, dir), 0o755); err != nil {
			return err
		}
	}
	settings := fmt.Sprintf(`Dir "%s/"; Dir::State::status "%[1]s/var/lib/dpkg/status";
APT::Architecture "amd64"; APT::Architectures { "amd64"; }; Acquire::Languages "none"; %s
`, inside, exactNames)
	var errs []error
	for name, content := range map[string][]byte{
		"apt.conf":                        []byte(settings),
		"etc/apt/sources.list":            []byte(strings.Join(sources, "\n") + "\n"),
		"etc/apt/trusted.gpg.d/guest.gpg": system.Keyring,
		"var/lib/dpkg/status":             system.Status,
	} {
		// A mirror's password may be in the sources. The keys are read by apt's own user.
		mode := os.FileMode(0o600)
		if strings.HasSuffix(name, ".gpg") {
			mode = 0o644
		}
		errs = append(errs, os.WriteFile(filepath.Join(root, name), content, mode))
	}
	return errors.Join(errs...)
}
