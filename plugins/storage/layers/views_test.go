package layers

import (
	"bytes"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/forkd/forkd/core/layer"
	"github.com/forkd/forkd/core/plugin/storage"
)

const viewSize, farPage = 1024 * page, 900 * page

func (h *host) view() string {
	view, err := h.ViewMemory(h.t.Context(), &storage.ViewMemoryRequest{Chain: []string{"base", "top"}, File: true})
	require.NoError(h.t, err)
	return view.GetFile()
}

func startWithView(t *testing.T) (*host, *os.File) {
	h := startHost(t, t.TempDir())
	h.addLayer("base", viewSize, "b", farPage)
	h.addLayer("top", viewSize, "t", page)
	return h, open(t, h.view())
}

func mapPrivately(t *testing.T, file *os.File) []byte {
	mapping, err := unix.Mmap(int(file.Fd()), 0, viewSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE)
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, unix.Munmap(mapping)) })
	return mapping
}

func TestSiblingsShareAViewsCacheAndNotTheirWrites(t *testing.T) {
	h, first := startWithView(t)
	mapping := mapPrivately(t, first)
	require.EqualValues(t, 't', mapping[page])
	mapping[page] = 'x'

	// Only the view's own cache still has the page.
	dirs, err := h.LocateLayers(t.Context(), &storage.Chain{Layers: []string{"top"}})
	require.NoError(t, err)
	writePage(t, open(t, dirs.GetPaths()[0]+"/memory"), "?", page)
	require.EqualValues(t, 't', mapPrivately(t, open(t, h.view()))[page])
}

func TestANewViewIsCachedWhereTwoEarlierOnesWereRead(t *testing.T) {
	h := startHost(t, t.TempDir())
	h.addLayer("base", viewSize, "b", page)
	for _, turn := range []struct{ top, cached string }{{"x", "?"}, {"y", "?"}, {"z", "z"}} {
		h.addLayer(turn.top, viewSize, turn.top, farPage)
		view, err := h.ViewMemory(t.Context(), &storage.ViewMemoryRequest{Chain: []string{"base", turn.top}, File: true})
		require.NoError(t, err)
		file := open(t, view.GetFile())
		dirs, err := h.LocateLayers(t.Context(), &storage.Chain{Layers: []string{turn.top}})
		require.NoError(t, err)
		writePage(t, open(t, dirs.GetPaths()[0]+"/memory"), "?", farPage)
		requirePage(t, file, turn.cached, farPage)
	}
}

func TestViewRefusesChanges(t *testing.T) {
	_, view := startWithView(t)
	mapping := mapPrivately(t, view)
	require.EqualValues(t, 't', mapping[page])
	_, err := view.WriteAt(pageOf("x"), page)
	require.ErrorIs(t, err, unix.EROFS)
	require.Error(t, view.Truncate(0))
	require.Error(t, unix.Fallocate(int(view.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, 0, viewSize))
	for _, flags := range []int{os.O_WRONLY, os.O_RDWR | os.O_TRUNC} {
		_, err = os.OpenFile(view.Name(), flags, 0)
		require.Error(t, err)
	}
	requirePage(t, view, "t", page)
	require.True(t, bytes.Equal(pageOf("t"), mapping[page:2*page]))
}

func TestViewHasHolesAndOutlivesItsLayersOnlyWhileOpen(t *testing.T) {
	h, view := startWithView(t)
	extents, err := layer.DataExtents(view)
	require.NoError(t, err)
	require.Equal(t, []layer.Extent{{Offset: page, Length: page}, {Offset: farPage, Length: page}}, extents)

	for _, id := range []string{"base", "top"} {
		require.FileExists(t, view.Name())
		_, err := h.RemoveLayer(t.Context(), &storage.Layer{Id: id})
		require.NoError(t, err)
	}
	require.NoFileExists(t, view.Name())
	requirePage(t, view, "b", farPage)
	requirePage(t, view, "\x00", 0)
}

func TestViewIsFoundOnlyWhileInUseOrPromised(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &views{dir: "mount", grace: time.Minute}
		chain := layer.Chain{{Parts: map[layer.Part]layer.Content{layer.Memory: {Size: page}}}}
		require.Empty(t, s.Find("top"))
		path, err := s.Make("top", chain)
		require.NoError(t, err)
		v := s.byTop.Get("top")

		time.Sleep(s.grace - time.Second)
		require.True(t, v.Hold())
		time.Sleep(time.Hour)
		require.Equal(t, path, s.Find("top"))
		v.Release()
		time.Sleep(s.grace + time.Second)
		require.Empty(t, s.Find("top"))
		require.False(t, v.Hold())

		_, err = s.Make("top", chain)
		require.NoError(t, err)
		require.True(t, v.Hold(), "it came back as another file, without its cache")
	})
}
