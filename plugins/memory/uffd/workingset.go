package uffd

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/forkd/forkd/core/base/fsutil"
)

const (
	// maxSetPages is 16 MiB: every later child pays for the whole set.
	maxSetPages = 4096
	maxSets     = 128
)

// workingSet is the pages that a view's first child asked for in its first moments.
// It is only a hint: what they hold always comes from the child's own view.
type workingSet struct {
	Size  int64    `json:"size"`
	Files []string `json:"files"`
	// Pages are sorted, and never change.
	Pages []int64 `json:"pages"`
	// Inherited says that it began as a relative's.
	Inherited bool      `json:"inherited"`
	Used      time.Time `json:"used"`
}

func (s *workingSet) valid() bool {
	return len(s.Pages) > 0 && len(s.Pages) <= maxSetPages && slices.IsSorted(s.Pages) &&
		s.Pages[0] >= 0 && s.Pages[len(s.Pages)-1] < s.Size/pageSize
}

// workingSets keeps a file for each set. Losing one costs only speed, so failures to write are ignored.
type workingSets struct {
	dir       string
	recordFor time.Duration

	mu sync.Mutex
	// Both are by file name.
	sets      map[string]*workingSet
	recording map[string]bool
}

func openWorkingSets(dir string, recordFor time.Duration) *workingSets {
	w := &workingSets{dir: dir, recordFor: recordFor, sets: map[string]*workingSet{}, recording: map[string]bool{}}
	names, _ := fsutil.Names(dir)
	for _, name := range names {
		if set := new(workingSet); fsutil.ReadJSON(filepath.Join(dir, name), set) == nil && set.valid() {
			w.sets[name] = set
		} else {
			w.drop(name)
		}
	}
	w.tidy()
	return w
}

// begin returns the pages to load into a new child, and a recording if it is the view's first.
func (w *workingSets) begin(v *view) ([]int64, *recording) {
	if v.name == "" || w.recordFor <= 0 {
		return nil, &recording{}
	}
	name := fmt.Sprintf("%x.json", sha256.Sum256([]byte(v.name)))
	w.mu.Lock()
	defer w.mu.Unlock()
	if own := w.sets[name]; own != nil && own.Size == v.size {
		own.Used = time.Now()
		return own.Pages, &recording{}
	}
	var inherited []int64
	if relative := w.closestRelative(v); relative != nil {
		relative.Used = time.Now()
		inherited = relative.Pages
	}
	if w.recording[name] {
		return inherited, &recording{}
	}
	w.recording[name] = true
	set := &workingSet{Size: v.size, Files: v.files, Pages: slices.Clone(inherited), Inherited: inherited != nil}
	return inherited, &recording{sets: w, name: name, set: set}
}

// closestRelative goes by shared files. It prefers a set that inherited nothing,
// since sets that are handed down would grow with each generation.
func (w *workingSets) closestRelative(v *view) (closest *workingSet) {
	best := 0
	for _, set := range w.sets {
		score := 0
		for _, file := range set.Files {
			if _, shared := slices.BinarySearch(v.files, file); shared {
				score++
			}
		}
		if score > 0 && !set.Inherited {
			score += len(v.files)
		}
		if score > best && set.Size == v.size {
			closest, best = set, score
		}
	}
	return closest
}

// end closes a recording, and keeps its set unless that is nil.
func (w *workingSets) end(name string, set *workingSet) {
	w.mu.Lock()
	defer w.mu.Unlock()
	delete(w.recording, name)
	if set == nil || !set.valid() {
		return
	}
	set.Used = time.Now()
	w.sets[name] = set
	// Not synced, since a guest waits: a torn file is dropped when it is read.
	if text, err := json.Marshal(set); err == nil && os.MkdirAll(w.dir, 0o700) == nil {
		_ = os.WriteFile(filepath.Join(w.dir, name), text, 0o600)
	}
	w.prune()
}

func (w *workingSets) tidy() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.prune()
	_ = os.Remove(w.dir) // only if it holds nothing
}

// prune drops the sets whose files are gone, and then those unused for longest.
func (w *workingSets) prune() {
	for name, set := range w.sets {
		if slices.ContainsFunc(set.Files, func(file string) bool { return !fsutil.Exists(file) }) {
			w.drop(name)
		}
	}
	newestFirst := slices.SortedFunc(maps.Keys(w.sets), func(a, b string) int { return w.sets[b].Used.Compare(w.sets[a].Used) })
	for _, name := range newestFirst[min(len(newestFirst), maxSets):] {
		w.drop(name)
	}
}

func (w *workingSets) drop(name string) {
	delete(w.sets, name)
	_ = os.Remove(filepath.Join(w.dir, name))
}

// recording gathers a working set. The zero value, like a finished one, does nothing.
type recording struct {
	sets *workingSets
	name string
	set  *workingSet
}

func (r *recording) active() bool { return r.set != nil }

func (r *recording) add(page int64) {
	if !r.active() {
		return
	}
	if at, known := slices.BinarySearch(r.set.Pages, page); !known && len(r.set.Pages) < maxSetPages {
		r.set.Pages = slices.Insert(r.set.Pages, at, page)
	}
	if len(r.set.Pages) == maxSetPages {
		r.finish()
	}
}

func (r *recording) finish() { r.endWith(r.set) }

func (r *recording) abandon() { r.endWith(nil) }

func (r *recording) endWith(set *workingSet) {
	if r.active() {
		r.sets.end(r.name, set)
		r.set = nil
	}
}
