package snapshot

import (
	"slices"

	"github.com/forkd/forkd/core/build/template"
	"github.com/forkd/forkd/core/snapshot/recipe"
)

// The first release stored no recipes, only a digest of each build's inputs. These are the digests
// of the snapshots that it built by itself, with the shipped template of each.
var firstReleaseBuilds = map[string]string{
	"e32eaf04916f24860f9072f38fa195f7e8d6fe3365145c069b6e853e79559132": "", // the default snapshot
	"e4b9519187a15302e36cce58860602e1797227b463f42c003643e93b99aec803": "base",
	"d27e64a808093fbebf6e53f9d88e2ada1c97726edbbd52fd1853573a14fff445": "code-interpreter-v1",
	"2d59a29d5dcaacb3ff5f245360ffec1b4d8a676926d2bd0744570d872077cb96": "coding-agent",
	"26c655adf50df91024d655cca3316f92e0e20eec4e3edcb70ac40bd0a71af492": "node",
	"1a69f5162c77e5ce2b1e864e1177a3b3eab1b96cc104942bac1702762b1ac148": "python-data",
}

// migrate fills in what a manifest of the first release does not say.
func (m *Manifest) migrate() {
	if m.Inputs != "" || m.StepKey != "" { // a build has always flushed
		m.DiskSynced = true
	}
	name, known := firstReleaseBuilds[m.Inputs]
	if !known || m.Remakeable {
		return
	}
	stage := recipe.Stage{Defaults: m.Defaults}
	if name != "" {
		shipped, err := template.Shipped(name)
		if err != nil {
			return
		}
		stage.Warm = shipped.Warm // none of them had a server
	}
	m.Recipe, m.Remakeable = recipe.Recipe{Stages: []recipe.Stage{stage}, Complete: true}, true
}

// inheritRecipe gives a branch of the first release the recipe of the build that it descends from.
func (x *index) inheritRecipe(branch *Manifest) {
	if branch.Inputs != "" || len(branch.Recipe.Stages) > 0 {
		return
	}
	for _, id := range slices.Backward(branch.Ancestors) {
		if ancestor := x.byID[id]; ancestor == nil {
			return // it may have been a build, with a stage of its own
		} else if ancestor.manifest.Inputs != "" {
			branch.Recipe = ancestor.manifest.Recipe
			return
		}
	}
}
