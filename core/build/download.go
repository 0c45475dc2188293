package build

import (
	"archive/tar"
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path"
	"time"

	"github.com/forkd/forkd/core/base/stall"
	"github.com/forkd/forkd/core/base/tarutil"
	"github.com/forkd/forkd/core/build/plan"
	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/guest"
)

// identifyDownloads fetches a copy's URLs, since only their content says whether the step can come from the cache.
func (p *plannedBuild) identifyDownloads(ctx context.Context, c *plan.Copy) (ids string, err error) {
	s := p.job.session
	if err := s.run(ctx, true); err != nil {
		return "", err
	}
	for _, source := range c.Sources {
		if source.URL != "" {
			id, err := p.download(ctx, s.vm.Guest, source)
			if ids += id; err != nil {
				return "", err
			}
		}
	}
	return ids, nil
}

// download returns the id of a tar that has the file. The guest makes the connections, so a Dockerfile reaches no more than its RUN could.
func (p *plannedBuild) download(ctx context.Context, g *guest.Client, source plan.Source) (id string, err error) {
	if id = p.downloads[source.URL+" "+source.Checksum]; id != "" {
		return id, nil
	}
	network := &http.Transport{DisableKeepAlives: true, DisableCompression: true, DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
		tunnel, err := g.DialOutside(ctx, address)
		if err != nil {
			return nil, err
		}
		return tunnel.Conn(), nil
	}}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, source.URL, nil)
	if err != nil {
		return "", errdefs.Invalid.Errorf("%w", err)
	}
	p.job.log.Line("downloading " + request.URL.Redacted())
	response, err := (&http.Client{Transport: stall.Transport{Network: network, Timeout: time.Minute}}).Do(request)
	if err != nil {
		return "", errdefs.Unavailable.Errorf("%.500s", err.Error())
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return "", errdefs.Invalid.Errorf("%.200s answers %d", request.URL.Redacted(), response.StatusCode)
	}
	header := &tar.Header{Name: path.Base(request.URL.Path), Mode: 0o600}
	if header.ModTime, _ = http.ParseTime(response.Header.Get("Last-Modified")); header.Name == "." || header.Name == "/" || header.Name == ".." {
		header.Name = "__unnamed__"
	}
	id, err = p.receive(func(w io.Writer) error { return p.spool(w, header, response.Body, source.Checksum) })
	if err == nil {
		p.downloads[source.URL+" "+source.Checksum] = id
	}
	return id, err
}

// spool writes a tar of one file, whose size is known only at its end.
func (p *plannedBuild) spool(w io.Writer, header *tar.Header, content io.Reader, checksum string) error {
	j := p.job
	file, err := os.Create(j.session.draft.Path("download"))
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	defer file.Close()
	hash, limit, charged := sha256.New(), j.machine.DiskMiB<<20, &charger{tenants: j.service.options.Tenants, owner: j.owner}
	defer func() { charged.tenants.CountDisk(j.owner, -charged.bytes) }()
	if header.Size, err = io.Copy(j.log.counting(io.MultiWriter(charged, file, hash)), io.LimitReader(content, limit)); err != nil {
		return err
	} else if found := fmt.Sprintf("sha256:%x", hash.Sum(nil)); header.Size == limit {
		return j.explainFullDisk(errGuestFull)
	} else if checksum != "" && found != checksum {
		return errdefs.Invalid.Errorf("the download has the digest %s, and --checksum says %s", found, checksum)
	}
	archive := tar.NewWriter(w)
	return cmp.Or(tarutil.Write(archive, header, io.NewSectionReader(file, 0, header.Size)), archive.Close())
}
