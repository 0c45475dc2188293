package cli

import (
	"bufio"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"github.com/forkd/forkd/bridge/api"
	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/config/document"
	"github.com/forkd/forkd/core/image/oci"
)

// buildDraft is a request that lacks the ids of its uploads.
type buildDraft struct {
	request   api.SnapshotRequest
	directory *template.Directory
	uploads   []pendingUpload
	// images are those that it will ask registries for.
	images []string
}

type pendingUpload struct {
	write func(io.Writer) error
	sent  func(id string)
	// size is 0 if it is not known.
	size int64
}

func (f *templateFlags) draft(from source) (*buildDraft, error) {
	env, envErr := parseEnv(f.env)
	labels, labelsErr := parseLabels(f.labels)
	if err := errors.Join(envErr, labelsErr); err != nil {
		return nil, err
	}
	d := &buildDraft{request: api.SnapshotRequest{
		Tag: cmp.Or(f.tag, from.Tag), From: from.From, ImageName: from.ImageName, Kernel: absolute(f.kernel),
		Env: overlay(from.Env, env), Labels: overlay(from.Labels, labels), Workdir: from.Workdir, User: from.User, Packages: from.Packages,
		Warm: from.Warm, Start: from.Start, Ready: from.Ready, ReadyTimeoutSecs: from.ReadyTimeout.Seconds(),
		VCPUs: unlessZero(cmp.Or(f.vcpus, from.VCPUs)), MemoryMiB: unlessZero(cmp.Or(f.memoryMiB, from.MemoryMiB)), DiskMiB: unlessZero(cmp.Or(f.diskMiB, from.DiskMiB)),
		Debian: from.Debian, Entrypoint: f.entrypoint, Reuse: true, NoCache: f.noCache,
	}}
	if d.request.Tag == "" && from.kind == templateFile {
		return nil, usageError("the snapshot needs a name: give --tag, or tag in %s", from.file)
	} else if d.request.Tag == "" && !f.dryRun {
		return nil, usageError("the snapshot needs a name: give --tag")
	}
	err := f.docker.apply(&d.request, from)
	if err == nil && from.kind == templateFile {
		err = cmp.Or(d.addImage(from), d.addSteps(from))
	} else if err == nil {
		err = d.addContext(from)
	}
	for _, entry := range f.standIns {
		err = cmp.Or(err, d.addStandIn(entry))
	}
	if err != nil {
		d.close()
		return nil, err
	}
	return d, nil
}

func overlay(base, top map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, base)
	maps.Copy(merged, top)
	return merged
}

// pathLike matches what is no registry's reference, or is surely meant as a file.
var pathLike = regexp.MustCompile(`^[./~]|\\|^[A-Za-z]:/|\.(tar|tgz|tar\.gz|tar\.zst)$`)

// addImage takes a name for a path if it looks like one, or if a file or a layout has it.
func (d *buildDraft) addImage(from source) error {
	path := filepath.FromSlash(from.Image)
	if !filepath.IsAbs(path) {
		path = filepath.Join(from.dir, path)
	}
	upload, exists, err := imageUpload(path)
	if from.Image == "" || (!exists && !pathLike.MatchString(from.Image)) {
		d.request.Image, d.images = from.Image, strings.Fields(from.Image)
		return nil
	} else if err != nil {
		return err
	}
	upload.sent = func(id string) { d.request.Image = "upload:" + id }
	d.uploads = append(d.uploads, upload)
	return nil
}

// imageUpload refuses a file that holds no image, before any of it is sent. exists is true of a file or a layout.
func imageUpload(path string) (upload pendingUpload, exists bool, err error) {
	info, err := os.Stat(path)
	if err != nil {
		return upload, false, fmt.Errorf("the image: %w", err)
	} else if !info.IsDir() {
		upload.write, upload.size = func(w io.Writer) error { return copyFile(w, path) }, info.Size()
		if !info.Mode().IsRegular() { // a pipe can be read only once
			return upload, true, nil
		}
		archive := piped(upload.write)
		defer archive.Close()
		return upload, true, document.Locate(path, oci.CheckArchive(archive))
	} else if _, err := os.Stat(filepath.Join(path, "index.json")); err != nil {
		return upload, false, fmt.Errorf("the image: the directory %s is not an OCI layout: it has no index.json", path)
	}
	upload.write = func(w io.Writer) error { return template.WriteTree(w, path) }
	return upload, true, nil
}

func copyFile(w io.Writer, path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	_, err = io.Copy(w, file)
	return err
}

func (d *buildDraft) addSteps(from source) (err error) {
	for _, step := range from.Steps {
		if step.Copy == nil {
			d.request.Steps = append(d.request.Steps, api.Step{Run: step.Run})
			continue
		}
		if d.directory == nil {
			if d.directory, err = template.OpenDir(from.dir, from.Ignore); err != nil {
				return err
			}
		}
		archive, err := d.directory.Find(*step.Copy)
		if err != nil {
			return document.Locate(from.file, err)
		}
		copied := &api.Copy{To: archive.To, Owner: step.Copy.Owner}
		d.request.Steps = append(d.request.Steps, api.Step{Copy: copied})
		d.uploads = append(d.uploads, pendingUpload{write: archive.Write, sent: func(id string) { copied.Upload = id }})
	}
	return nil
}

func (d *buildDraft) close() {
	if d.directory != nil {
		_ = d.directory.Close()
	}
}

// complete streams each upload to send.
func (d *buildDraft) complete(ctx context.Context, send func(context.Context, io.Reader) (id string, err error)) error {
	for _, upload := range d.uploads {
		err := consume(piped(upload.write), upload.size, isTerminal(os.Stderr), func(archive io.Reader) error {
			id, err := send(ctx, archive)
			upload.sent(id)
			return err
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// piped is a reader of what write writes.
func piped(write func(io.Writer) error) io.ReadCloser {
	reader, writer := io.Pipe()
	go func() {
		buffered := bufio.NewWriterSize(writer, 256<<10)
		err := write(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		writer.CloseWithError(err)
	}()
	return reader
}

func digestOnly(ctx context.Context, archive io.Reader) (string, error) {
	hash := sha256.New()
	_, err := io.Copy(hash, interruptible(ctx, archive))
	return fmt.Sprintf("sha256:%x", hash.Sum(nil)), err
}
