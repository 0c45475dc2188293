# Node.js and npm from Debian, beside the default image's Python.
tag: node
memory: 1GiB
packages: [nodejs, npm]
env:
  NPM_CONFIG_UPDATE_NOTIFIER: "false"
# What the parent has read, its children share.
warm: |
  __import__("subprocess").run(["node", "--eval", "require('fs'); require('http')"], check=True)
