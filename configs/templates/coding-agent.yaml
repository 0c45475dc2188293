# A workspace for a coding agent: compilers, Python and Node.js, and tools to search and patch with.
tag: coding-agent
vcpus: 2
memory: 2GiB
disk: 20GiB
packages:
  - build-essential pkg-config python3-dev python3-pytest nodejs npm
  - ripgrep fd-find jq patch file tree unzip zip xz-utils sqlite3 openssh-client
user: user
workdir: /workspace
env:
  # Nothing may wait for a person.
  PAGER: cat
  GIT_TERMINAL_PROMPT: "0"
  NPM_CONFIG_UPDATE_NOTIFIER: "false"
run:
  - |
    set -e
    ln -s /usr/bin/fdfind /usr/local/bin/fd
    git config --system user.name agent
    git config --system user.email agent@forkd.invalid
    git config --system init.defaultBranch main
    git config --system safe.directory '*'
