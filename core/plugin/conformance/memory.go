package conformance

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	"github.com/forkd/forkd/core/errdefs"
	"github.com/forkd/forkd/core/plugin"
	"github.com/forkd/forkd/core/plugin/memory"
)

const page = 4096

// pages makes a page of each character. A space is a page of zeros.
func pages(text string) []byte {
	var data []byte
	for _, letter := range []byte(text) {
		if letter == ' ' {
			letter = 0
		}
		data = append(data, bytes.Repeat([]byte{letter}, page)...)
	}
	return data
}

// letters is the reverse of pages, which keeps a failure's report short. A mixed page is a question mark.
func letters(data []byte) string {
	var text []byte
	for content := range slices.Chunk(data, page) {
		letter := cmp.Or(content[0], ' ')
		if !bytes.Equal(content, pages(string(letter))) {
			letter = '?'
		}
		text = append(text, letter)
	}
	return string(text)
}

func readPages(t *testing.T, path string) string { return letters(got(os.ReadFile(path)).ok(t)) }

// overlaid returns the content of a file, or zeros if there is none, with pieces laid over it.
func overlaid(t *testing.T, file string, size int64, pieces []*memory.Piece) string {
	content := make([]byte, size)
	if file != "" {
		content = got(os.ReadFile(file)).ok(t)
	}
	for _, piece := range pieces {
		copy(content[piece.GetOffset():], got(os.ReadFile(piece.GetPath())).ok(t)[piece.GetOffset():][:piece.GetLength()])
	}
	return letters(content)
}

// Memory tests a memory backend.
func Memory(t *testing.T, spec plugin.Spec) {
	client, crash := start(t, memory.Kind, spec)
	ctx := t.Context()
	info, err := client.Probe(ctx, &memory.ProbeRequest{})
	if errors.Is(err, errdefs.Unsupported) || info.GetSourceKind() == memory.SourceKind_SOURCE_KIND_FAULT_HANDLER {
		RequireUserfaultfd(t)
	}
	require.NoError(t, err)
	require.NotZero(t, info.GetSourceKind())

	content := pages("ab d")
	viewOf := func(path string) *memory.View {
		size := int64(len(content))
		if info.GetNeedsFile() {
			return &memory.View{Size: size, File: path}
		}
		return &memory.View{Size: size, Pieces: []*memory.Piece{{Path: path, Length: 2 * page}, {Path: path, Offset: 3 * page, Length: page}}}
	}
	path := filepath.Join(spec.DataDir, "memory")
	require.NoError(t, os.WriteFile(path, content, 0o600))
	request := &memory.PrepareRequest{Id: "first", View: viewOf(path)}
	source := got(client.Prepare(ctx, request)).ok(t)

	t.Run("the source holds the view's memory", func(t *testing.T) {
		require.Equal(t, info.GetSourceKind(), source.GetKind())
		require.Equal(t, "ab d", readSource(t, source, int64(len(content))))
		require.Equal(t, "ab d", readPages(t, path), "the view's file was changed")
	})
	t.Run("the source is the same when asked for again", func(t *testing.T) {
		require.True(t, proto.Equal(source, got(client.Prepare(ctx, request)).ok(t)))
		crash()
		require.True(t, proto.Equal(source, got(client.Prepare(ctx, request)).ok(t)))
		require.Equal(t, []string{"first"}, got(client.List(ctx, &memory.ListRequest{})).ok(t).GetIds())
	})
	if source.GetKind() == memory.SourceKind_SOURCE_KIND_FAULT_HANDLER {
		t.Run("a VMM is served after the plugin has died", func(t *testing.T) {
			vmm := NewFaultingVMM(t, int64(len(content)))
			vmm.Connect(got(client.Prepare(ctx, &memory.PrepareRequest{Id: "second", View: viewOf(path)})).ok(t).GetPath())
			crash()
			require.Equal(t, "ab d", letters(vmm.Read(vmm.Regions[0])))
			got(client.Release(ctx, &memory.Instance{Id: "second"})).ok(t)
		})
		t.Run("wait answers only for a source that is not served", func(t *testing.T) {
			require.NotEmpty(t, got(client.Wait(ctx, &memory.Instance{Id: "unknown"})).ok(t).GetReason())
			brief, cancel := context.WithCancel(ctx)
			defer time.AfterFunc(100*time.Millisecond, cancel).Stop()
			got(client.Wait(brief, &memory.Instance{Id: "first"})).fails(t, context.Canceled)
		})
	}
	t.Run("a missing or short file is refused", func(t *testing.T) {
		got(client.Prepare(ctx, &memory.PrepareRequest{Id: "missing", View: viewOf(path + ".absent")})).fails(t, errdefs.NotFound)
		require.NoError(t, os.WriteFile(path+".short", content[:page], 0o600))
		got(client.Prepare(ctx, &memory.PrepareRequest{Id: "short", View: viewOf(path + ".short")})).fails(t, errdefs.Invalid)
	})
	t.Run("release leaves nothing, and can be repeated", func(t *testing.T) {
		for _, id := range []string{"first", "first", "unknown"} {
			got(client.Release(ctx, &memory.Instance{Id: id})).ok(t)
		}
		require.Empty(t, got(client.List(ctx, &memory.ListRequest{})).ok(t).GetIds())
		require.FileExists(t, path)
	})
}

// readSource reads the memory as a VMM would.
func readSource(t *testing.T, source *memory.Source, size int64) string {
	if source.GetKind() == memory.SourceKind_SOURCE_KIND_FILE {
		return overlaid(t, source.GetPath(), size, source.GetPatches())
	}
	// Two regions, as a guest above 3 GiB has.
	vmm := NewFaultingVMM(t, page, size-page)
	vmm.Connect(source.GetPath())
	return letters(vmm.Read(vmm.Regions[0])) + letters(vmm.Read(vmm.Regions[1]))
}
