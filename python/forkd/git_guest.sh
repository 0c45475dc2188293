# shellcheck shell=sh
# What `explore` does in a sandbox's copy of a repository.
# The arguments are the pack's path, the base commit, and a function with its own.
set -e
pack=$1 commit=$2; shift 2

# Any two projects share a README and dot files, so those are not counted.
count() {
  git --git-dir="$scratch" --work-tree=. ls-files "$@" -- ':!.*' ':!README*' ':!LICEN[CS]E*' | wc -l
}
holds_project() {
  all=$(count); shared=$((all - $(count --deleted)))
  [ $shared -gt 0 ] || return
  [ $((2 * shared)) -ge "$all" ] || [ "$(count --others --exclude-standard)" -le $shared ]
}

# Unpacks the commit at the path $1, which may be empty, and prints the copy's directory.
check_out() {
  target=$1 scratch=${pack%.pack}.git hash=sha1
  [ ${#commit} = 40 ] || hash=sha256
  git init -q --bare --object-format="$hash" "$scratch"
  git --git-dir="$scratch" index-pack --stdin <"$pack" >/dev/null
  git --git-dir="$scratch" read-tree "$commit"

  # What the image has installed from its own copy must find the attempt's files there.
  if [ -z "$target" ]; then
    target=$(git -c safe.directory='*' rev-parse --show-toplevel 2>/dev/null || pwd)
    [ "$target" != / ] && (cd "$target" && holds_project) || target=repo
  fi
  case $target in /*) ;; *) target=./$target ;; esac
  mkdir -p "$target"; cd -P "$target"

  # shellcheck disable=SC3067 # dash, bash and BusyBox all have -O
  [ -O . ] || git config --global --add safe.directory "$PWD"
  [ -e .git ] || git init -q -b main --object-format="$hash"
  git config user.name forkd; git config user.email forkd@localhost
  git index-pack --stdin <"$pack" >/dev/null; rm -rf "$pack" "$scratch"
  git rev-list "$commit" >/dev/null 2>&1 || echo "$commit" >>"$(git rev-parse --git-path shallow)"
  git reset -q --hard "$commit"

  # The image's other files, such as what it has compiled, stay and are no attempt's work.
  exclude=$(git rev-parse --git-path info/exclude); mkdir -p "${exclude%/*}"
  others=$(git ls-files -z --others --exclude-standard --directory --no-empty-directory |
    tr '\n\0' '?\n' | sed 's/[][*\\ ]/\\&/g; s|^|/|')
  printf '\n%s\n' "$others" >>"$exclude"
  pwd
}

# Commits all changes with the message $1, packs what is new, and prints the last commit.
pack_changes() {
  git add -A; git diff --cached --quiet || git commit -q --no-verify -m "$1"
  printf 'HEAD\n^%s\n' "$commit" | git pack-objects -q --revs --stdout >"$pack"
  git rev-parse HEAD
}

"$@"
