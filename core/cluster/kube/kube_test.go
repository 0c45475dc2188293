package kube

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"k8s.io/apimachinery/pkg/apis/meta/v1/unstructured"
	"k8s.io/apimachinery/pkg/util/validation"

	"github.com/forkd/forkd/core/errdefs"
)

var things = Custom("Thing", "things")

func object(name, record string) *unstructured.Unstructured {
	return &unstructured.Unstructured{Object: map[string]any{"metadata": map[string]any{"name": name}, "spec": map[string]any{"record": record}}}
}

func TestARecordOfFormatOneIsReadWhole(t *testing.T) {
	const name = "abc-ba7816bf8f01"
	key, value, err := decode[[]int](things, object(name, `{"format":1,"key":"abc","value":[1,2]}`))
	require.NoError(t, err)
	assert.Equal(t, "abc", key)
	assert.Equal(t, []int{1, 2}, *value)

	_, _, err = decode[[]int](things, object(name, `{"format":2,"key":7}`))
	require.ErrorIs(t, err, errdefs.Unsupported)
	for _, damaged := range []string{`{`, `{"format":1,"key":"other","value":[]}`, `{"format":1,"key":"abc","value":"text"}`} {
		_, _, err = decode[[]int](things, object(name, damaged))
		require.ErrorContains(t, err, name+" is damaged")
	}
}

func TestEveryKeyHasANameOfItsOwn(t *testing.T) {
	names := map[string]bool{}
	for _, key := range []string{"", "a", "A", "a_", "a-", "-a", "team/a", "(administrator)", "żółw", strings.Repeat("a", 200), strings.Repeat("a", 201)} {
		name := things.nameOf(key)
		assert.Empty(t, validation.IsDNS1123Label(name), name)
		assert.False(t, names[name], name)
		names[name] = true
	}
}

func TestTheCacheNeverGoesBackInTime(t *testing.T) {
	type entries = map[string]entry[string]
	c := cache[string]{entries: entries{}}
	require.True(t, c.put("key", entry[string]{5, new("new")}, false))
	require.False(t, c.put("key", entry[string]{4, new("old")}, false))
	require.False(t, c.tombstone("key", 4), "a reply from before it was made")
	require.Empty(t, c.replace(entries{}, 3), "and such a list")
	require.False(t, c.put("key", entry[string]{version: 4}, true), "and the deletion of an earlier one")
	require.Equal(t, "new", *c.get("key").value)

	require.True(t, c.put("key", entry[string]{version: 6}, true))
	require.False(t, c.put("key", entry[string]{5, new("late")}, false))
	require.Empty(t, c.all())

	c.forgetVersions()
	require.Equal(t, []string{"key"}, c.replace(entries{"key": {2, new("restored")}}, 2))
	require.Equal(t, []string{"key"}, c.replace(entries{}, 3))
	require.Empty(t, c.all())
}
