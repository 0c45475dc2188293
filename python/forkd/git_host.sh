# shellcheck shell=sh disable=SC2329
# What `explore` does in the user's repository. The first argument names the function.
# It runs as a git alias, so in git's own shell on Windows, and at the top of the working tree.
# The working tree, the index and HEAD are never written.
set -e

# Prints HEAD, or a commit on it of the changes that are not committed.
base() {
  head=$(git rev-parse -q --verify HEAD) || { echo "the repository has no commit yet" >&2; exit 1; }
  GIT_INDEX_FILE=$(git rev-parse --git-path "forkd-index.$$"); export GIT_INDEX_FILE
  trap 'rm -f "$GIT_INDEX_FILE"' EXIT
  git read-tree "$head"; git add -A
  tree=$(git write-tree)
  if [ "$tree" = "$(git rev-parse "$head^{tree}")" ]; then echo "$head"; return; fi
  export GIT_AUTHOR_NAME=forkd GIT_AUTHOR_EMAIL=forkd@localhost
  export GIT_COMMITTER_NAME=forkd GIT_COMMITTER_EMAIL=forkd@localhost
  git commit-tree --no-gpg-sign -p "$head" -m "Changes that were not committed" "$tree"
}

# Prints a pack of the commit $1 and its files, without their history.
pack() {
  objects=$(git rev-list --objects --no-walk --no-object-names "$1")
  printf '%s\n' "$objects" | git pack-objects -q --stdout
}

# Reads a guest's pack of at most 1 GiB, checks it, and makes the branch $1 at its commit $2.
add_branch() {
  git index-pack --stdin --strict --max-input-size=1073741824
  git branch --no-track "$1" "$2"
}

"$@"
exit # git appends the arguments to an alias once more
