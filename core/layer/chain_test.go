package layer

import (
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/forkd/forkd/core/errdefs"
)

// modelSize is small, so that random extents often meet at their edges.
const modelSize = 48

// randomExtents are sorted. Some touch, and some lists are empty.
func randomExtents(random *rand.Rand) (extents []Extent) {
	longest, widestGap := 1+random.Int64N(modelSize), 1+random.Int64N(modelSize+10)
	for at := random.Int64N(widestGap); at < modelSize; {
		extent := Extent{at, min(1+random.Int64N(longest), modelSize-at)}
		extents, at = append(extents, extent), extent.End()+random.Int64N(widestGap)
	}
	return extents
}

func paint[T any](model []T, value T, extents ...Extent) {
	for _, extent := range extents {
		for at := extent.Offset; at < extent.End(); at++ {
			model[at] = value
		}
	}
}

// describedLayer has an index in memory, and no files.
func describedLayer(dir string, extents []Extent) *Layer {
	return &Layer{Dir: dir, Parts: map[Part]Content{Memory: {Size: modelSize, Extents: extents}}}
}

// randomChain returns the content that the chain should have. No byte of its files is zero.
func randomChain(t *testing.T, random *rand.Rand) (chain Chain, model []byte) {
	t.Helper()
	model = make([]byte, modelSize)
	for range 1 + random.IntN(6) {
		l, data := describedLayer(t.TempDir(), randomExtents(random)), make([]byte, modelSize)
		for i := range data {
			data[i] = byte(1 + random.IntN(255))
		}
		require.NoError(t, os.WriteFile(l.Path(Memory), data, 0o600))
		for _, extent := range l.Parts[Memory].Extents {
			copy(model[extent.Offset:extent.End()], data[extent.Offset:])
		}
		chain = append(chain, l)
	}
	return chain, model
}

func TestPiecesNameTheTopmostLayerOfEachByte(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 0))
		var chain Chain
		var before [][]Extent
		want := make([]string, modelSize)
		for depth := range random.IntN(10) {
			extents := randomExtents(random)
			l := describedLayer(string(rune('a'+depth)), extents)
			chain, before = append(chain, l), append(before, slices.Clone(extents))
			paint(want, l.Path(Memory), extents...)
		}
		got, end := make([]string, modelSize), int64(0)
		for _, piece := range chain.Pieces(Memory) {
			require.True(t, piece.Offset >= end && piece.Length > 0, "seed %d: %v follows %d", seed, piece, end)
			paint(got, piece.Path, piece.Extent)
			end = piece.End()
		}
		require.Equal(t, want, got, "seed %d", seed)
		for i, l := range chain {
			require.Equal(t, before[i], l.Parts[Memory].Extents, "seed %d: a cached layer was changed", seed)
		}
	}
}

func TestSubtractMatchesTheModel(t *testing.T) {
	for seed := range uint64(2000) {
		random := rand.New(rand.NewPCG(seed, 1))
		from, removed, model := randomExtents(random), randomExtents(random), make([]bool, modelSize)
		paint(model, true, from...)
		paint(model, false, removed...)
		var want []Extent
		for at, left := range model {
			if left && (at == 0 || !model[at-1]) {
				want = append(want, Extent{int64(at), 1})
			} else if left {
				want[len(want)-1].Length++
			}
		}
		require.Equal(t, want, Subtract(from, removed), "%v less %v", from, removed)
	}
}

func TestFlattenMatchesTheModel(t *testing.T) {
	// The same target each time: nothing of the last content may show through.
	target := filepath.Join(t.TempDir(), "flat")
	for seed := range uint64(40) {
		chain, model := randomChain(t, rand.New(rand.NewPCG(seed, 2)))
		require.NoError(t, chain.Flatten(Memory, target))
		flat, err := os.ReadFile(target)
		require.NoError(t, err)
		require.Equal(t, model, flat, "seed %d", seed)
	}
}

func TestReaderMatchesTheModel(t *testing.T) {
	for seed := range uint64(40) {
		random := rand.New(rand.NewPCG(seed, 3))
		chain, model := randomChain(t, random)
		model = append(model, make([]byte, 2*modelSize)...)
		reader, err := NewReader(chain.Pieces(Memory))
		require.NoError(t, err)
		for range 50 {
			offset, buffer := random.IntN(modelSize+5), slices.Repeat([]byte{0xff}, random.IntN(modelSize))
			n, err := reader.ReadAt(buffer, int64(offset))
			require.NoError(t, err)
			require.Equal(t, model[offset:offset+len(buffer)], buffer[:n], "seed %d, offset %d", seed, offset)
		}
		require.NoError(t, reader.Close())
	}
}

func TestAShortFileIsAnErrorAndNotZeros(t *testing.T) {
	chain, target := Chain{describedLayer(t.TempDir(), []Extent{{0, modelSize}})}, filepath.Join(t.TempDir(), "flat")
	require.NoError(t, os.WriteFile(chain[0].Path(Memory), make([]byte, modelSize-1), 0o600))
	require.ErrorContains(t, chain.Flatten(Memory, target), "ends before byte 48")
	assert.NoFileExists(t, target)

	reader, err := NewReader(chain.Pieces(Memory))
	require.NoError(t, err)
	defer reader.Close()
	_, err = reader.ReadAt(make([]byte, modelSize), 0)
	assert.Error(t, err)
}

func TestAChainNeedsLayersOfOneSize(t *testing.T) {
	larger := &Layer{Parts: map[Part]Content{Memory: {Size: modelSize + 1}}}
	for _, chain := range []Chain{nil, {describedLayer("", nil), larger}} {
		_, err := chain.Size(Memory)
		assert.ErrorIs(t, err, errdefs.Invalid)
	}
}
