package template

import (
	"errors"
	"maps"
	"math"
	"path"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/forkd/forkd/core/config/document"
)

// field reads one key's value.
type field func(key string, n document.Node) error

// sameKey gives the key for which a name of the REST API stands.
var sameKey = map[string]string{"memory_mib": "memory", "disk_mib": "disk", "ready_timeout_secs": "ready_timeout"}

func (t *Template) fill(root document.Node) error {
	if root.Kind == document.Null {
		return errors.New("the template is empty")
	}
	var copies, commands, mixed []Step
	lines, err := readTable("a template", gatherSections(root, "env", "labels"), map[string]field{
		"tag": word(&t.Tag), "from": word(&t.From), "image": word(&t.Image), "image_name": word(&t.ImageName), "debian": parsed(&t.Debian, ParseDebian),
		"workdir": word(&t.Workdir), "user": word(&t.User), "packages": each(packagesInto(&t.Packages)),
		"env": pairs(&t.Env), "labels": pairs(&t.Labels), "ignore": each(appendWord(&t.Ignore)),
		"copy": each(copyInto(&copies)), "run": each(runInto(&commands)), "steps": each(stepInto(&mixed)),
		"warm": lines(&t.Warm), "start": verbatim(&t.Start), "ready": verbatim(&t.Ready),
		"ready_timeout": parsed(&t.ReadyTimeout, parseDuration),
		"vcpus":         parsed(&t.VCPUs, parseCount),
		"memory":        parsed(&t.MemoryMiB, parseMebibytes), "disk": parsed(&t.DiskMiB, parseMebibytes),
	})
	if err != nil {
		return err
	}
	if t.From != "" && t.Image != "" {
		return document.ErrorAt(max(lines["from"], lines["image"]), "from and image exclude each other: a build has one base")
	}
	if lines["debian"] > 0 && t.From+t.Image != "" {
		return document.ErrorAt(lines["debian"], "debian chooses the release of the default image, so it excludes from and image")
	}
	// The order of keys is not that of the steps, so a file that reads otherwise is refused.
	if len(mixed) > 0 && len(copies)+len(commands) > 0 {
		return document.ErrorAt(lines["steps"], "steps excludes copy and run beside it: make them items of steps")
	}
	t.Steps = slices.Concat(copies, commands, mixed)
	return nil
}

// gatherSections turns keys such as env.NAME, which is how TOML may spell them, into one section.
func gatherSections(root document.Node, names ...string) document.Node {
	for _, name := range names {
		section := document.Node{Kind: document.Table, Key: name}
		root.Children = slices.DeleteFunc(slices.Clone(root.Children), func(child document.Node) (within bool) {
			if child.Key, within = strings.CutPrefix(child.Key, name+"."); within {
				section.Line, section.Children = child.Line, append(section.Children, child)
			}
			return within
		})
		if len(section.Children) > 0 {
			root.Children = append(root.Children, section)
		}
	}
	return root
}

// readTable hands each key's value to its field, and returns the keys' lines.
func readTable(what string, table document.Node, fields map[string]field) (map[string]int, error) {
	known := slices.Sorted(maps.Keys(fields))
	if table.Kind != document.Table {
		return nil, document.ErrorAt(table.Line, "%s has keys and their values (in YAML, `key: value`); the keys are %s", what, strings.Join(known, ", "))
	}
	lines := map[string]int{}
	for _, child := range table.Children {
		key := strings.ReplaceAll(strings.ToLower(child.Key), "-", "_")
		if same, ok := sameKey[key]; ok {
			key = same
		}
		read, ok := fields[key]
		if !ok {
			return nil, document.ErrorAt(child.Line, "unknown key %.100q: did you mean %q? The keys of %s are %s", child.Key, document.Nearest(key, known), what, strings.Join(known, ", "))
		}
		if first, repeated := lines[key]; repeated {
			return nil, document.ErrorAt(child.Line, "%s is set twice, first on line %d", key, first)
		}
		if lines[key] = child.Line; child.Kind != document.Null {
			if err := read(key, child); err != nil {
				return nil, err
			}
		}
	}
	return lines, nil
}

func stepInto(steps *[]Step) field {
	return func(_ string, n document.Node) error {
		if n.Kind == document.Scalar {
			return runInto(steps)("run", n)
		}
		keys, err := readTable("a step", n, map[string]field{"run": each(runInto(steps)), "copy": each(copyInto(steps))})
		if err == nil && len(keys) != 1 {
			return document.ErrorAt(n.Line, "a step has either run or copy")
		}
		return err
	}
}

func runInto(steps *[]Step) field {
	return func(key string, n document.Node) error {
		var step Step
		err := verbatim(&step.Run)(key, n)
		if step.Run != "" {
			*steps = append(*steps, step)
		}
		return err
	}
}

var driveLetter = regexp.MustCompile(`^[A-Za-z]:`)

func copyInto(steps *[]Step) field {
	return func(_ string, n document.Node) error {
		c := Copy{Line: n.Line}
		if _, err := readTable("a copy", n, map[string]field{"from": word(&c.From), "to": word(&c.To), "owner": word(&c.Owner)}); err != nil {
			return err
		}
		if c.From == "" || c.To == "" {
			return document.ErrorAt(n.Line, "a copy needs both from and to")
		}
		written := c.From
		// A template may have been written on Windows.
		c.From = path.Clean(strings.ReplaceAll(written, `\`, "/"))
		if first, _, _ := strings.Cut(c.From, "/"); first == "" || first == ".." || first == "~" || driveLetter.MatchString(first) {
			return document.ErrorAt(n.Line, "copy cannot be from %.200q: want a path inside the template's directory, relative to it", written)
		}
		*steps = append(*steps, Step{Copy: &c})
		return nil
	}
}

func parseCount(text string) (int, error) { return document.Count(text, 1, math.MaxInt32) }

// parseMebibytes takes a bare number as MiB.
func parseMebibytes(text string) (int64, error) {
	if count, err := parseCount(text); err == nil {
		return int64(count), nil
	}
	size, err := document.Size(text, 1<<20)
	if err != nil {
		return 0, errors.New("want a size of at least 1 MiB, as in 512M or 2GiB")
	}
	return (size + 1<<20 - 1) >> 20, nil
}

// parseDuration takes a bare number as seconds.
func parseDuration(text string) (time.Duration, error) {
	if seconds, err := parseCount(text); err == nil {
		return time.Duration(seconds) * time.Second, nil
	}
	duration, err := time.ParseDuration(strings.ReplaceAll(text, " ", ""))
	if err != nil || duration <= 0 {
		return 0, errors.New("want a time, as in 90s or 5m")
	}
	return duration, nil
}
