version: "2"

linters:
  default: standard
  enable:
    - bodyclose
    - depguard
    - errorlint
    - misspell
    - modernize
    - nilerr
    - revive
    - unconvert
    - unparam
    - usestdlibvars
  settings:
    # The directions of imports, as docs/architecture.md gives them.
    depguard:
      rules:
        core:
          files: ["${base-path}/core/**"]
          deny:
            - { pkg: github.com/forkd/forkd/plugins, desc: core reaches plugins through their contracts }
            - { pkg: github.com/forkd/forkd/bridge, desc: the bridge calls core }
            - { pkg: github.com/forkd/forkd/cmd, desc: cmd is wiring }
        guest:
          files: ["${base-path}/core/guest/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/guest
            - github.com/forkd/forkd/core/errdefs
            - github.com/forkd/forkd/core/base/fsutil
          deny:
            - { pkg: github.com/forkd/forkd, desc: the agent must stay small }
        plugins:
          files: ["${base-path}/plugins/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/plugin
            - github.com/forkd/forkd/core/errdefs
            - github.com/forkd/forkd/core/base/fsutil
            - github.com/forkd/forkd/core/guest/wire
            - github.com/forkd/forkd/core/base/host
            - github.com/forkd/forkd/core/layer
            - github.com/forkd/forkd/core/egress/policy
            - github.com/forkd/forkd/plugins/internal
            - github.com/forkd/forkd/plugins/hypervisor/bare
            - github.com/forkd/forkd/plugins/hypervisor/internal
            - github.com/forkd/forkd/plugins/network/internal
            - github.com/forkd/forkd/plugins/storage/internal
          deny:
            - { pkg: github.com/forkd/forkd, desc: a backend uses its contract and the leaf packages of core }
        bridge:
          files: ["${base-path}/bridge/**"]
          deny:
            - { pkg: github.com/forkd/forkd/plugins, desc: the bridge calls core }
            - { pkg: github.com/forkd/forkd/cmd, desc: cmd is wiring }
  exclusions:
    presets:
      - std-error-handling
    rules:
      # These methods are documented in their contract.
      - path: ^plugins/
        linters: [revive]
        text: "exported:"

formatters:
  enable:
    - gofmt
    - goimports
  settings:
    goimports:
      local-prefixes: [github.com/forkd/forkd]
