package build

import (
	"context"
	"log/slog"
	"time"

	"github.com/forkd/forkd/core/snapshot"
)

// uploadGrace is the time that a client has between sending a file and starting its build, before a prune takes the file.
const uploadGrace = 10 * time.Minute

// unstock lets a downloaded image go with the last snapshot that has it.
func (s *Service) unstock(built Result) {
	if built.Manifest == nil || built.Reused {
		return
	} else if err := s.catalog.Images.Unstock(built.Manifest.Machine.Image); err != nil {
		slog.Warn("noting that a downloaded image is in use", "error", err)
	}
}

// Leftovers returns what unfinished builds keep for another try: their steps, and the files of the uploads that Prune would take.
func (s *Service) Leftovers() (steps []snapshot.Ref, uploads []string) {
	s.kept.mu.Lock()
	for _, step := range s.kept.byTag {
		steps = append(steps, step.ref())
	}
	s.kept.mu.Unlock()
	s.Uploads.mu.Lock()
	defer s.Uploads.mu.Unlock()
	for path, found := range s.Uploads.files {
		if found.isLeftOver() {
			uploads = append(uploads, path)
		}
	}
	return steps, uploads
}

func (u *upload) isLeftOver() bool { return time.Since(u.used) > uploadGrace }

// Prune removes the Leftovers, and then the kernels and images that no snapshot has. While a build runs it does nothing, and reports that.
func (s *Service) Prune(ctx context.Context) (isBuilding bool, err error) {
	if !s.working.TryLock() {
		return true, nil
	}
	defer s.working.Unlock()
	s.kept.dropWhere(ctx, func(keptStep) bool { return true })
	s.Uploads.removeWhere((*upload).isLeftOver)
	return false, s.catalog.PruneBlobs(ctx)
}
