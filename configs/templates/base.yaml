# What E2B's SDKs start by default: the user `user`, with compilers, Python and Node.js.
tag: base
packages: [build-essential, jq, nodejs, npm, unzip, wget]
env:
  NPM_CONFIG_UPDATE_NOTIFIER: "false"
run:
  # Programs written for E2B install there without sudo.
  - mkdir -p /code && find /code /usr/local -type d -exec chmod a+rwx {} +
# What the parent has read, its children share.
warm: |
  __import__("subprocess").run(["su", "--login", "user", "-c", "sudo git --version"], check=True)
