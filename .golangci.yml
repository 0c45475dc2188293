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
        # The layers of core, from the bottom up. Each rule names what is above its layer.
        core-base:
          files: ["${base-path}/core/{base,errdefs,layer}/**", "!$test", "!**/testenv/**"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/base
            - github.com/forkd/forkd/core/errdefs
          deny:
            - { pkg: github.com/forkd/forkd, desc: the lowest layer knows nothing of sandboxes }
        core-below-vm:
          files: ["${base-path}/core/{tenant,egress,image,guest,config,plugin}/**", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/vm, desc: it is in a higher layer }
            - { pkg: github.com/forkd/forkd/core/volume, desc: it is in a higher layer }
        core-below-snapshot:
          files: ["${base-path}/core/{tenant,egress,image,guest,config,plugin,vm,volume}/**", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/snapshot, desc: it is in a higher layer }
        core-below-build:
          files: ["${base-path}/core/{tenant,egress,image,guest,config,plugin,vm,volume,snapshot}/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/build/template # which only reads template files
          deny:
            - { pkg: github.com/forkd/forkd/core/build, desc: it is in a higher layer }
            - { pkg: github.com/forkd/forkd/core/sandbox, desc: it is in a higher layer }
        core-build:
          files: ["${base-path}/core/build/**", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/sandbox, desc: it is in a higher layer }
        core-state-machine:
          files: ["${base-path}/core/sandbox/*.go", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/sandbox/, desc: it is in a higher layer }
        core-below-cluster:
          files: ["${base-path}/core/{tenant,egress,image,guest,config,plugin,vm,volume,snapshot,build,sandbox}/**", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/cluster, desc: it is in a higher layer }
            - { pkg: github.com/forkd/forkd/core/engine, desc: it is in a higher layer }
        core-cluster:
          files: ["${base-path}/core/cluster/**", "!$test"]
          deny:
            - { pkg: github.com/forkd/forkd/core/engine, desc: it is in a higher layer }
        guest:
          files: ["${base-path}/core/guest/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/guest
            - github.com/forkd/forkd/core/errdefs
            - github.com/forkd/forkd/core/base/ctxutil
            - github.com/forkd/forkd/core/base/fsutil
            - github.com/forkd/forkd/core/base/tarutil
            - github.com/forkd/forkd/python # one embedded file
          deny:
            - { pkg: github.com/forkd/forkd, desc: the agent must stay small }
        plugins:
          files: ["${base-path}/plugins/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/forkd/forkd/core/plugin
            - github.com/forkd/forkd/core/errdefs
            - github.com/forkd/forkd/core/base/ctxutil
            - github.com/forkd/forkd/core/base/fsutil
            - github.com/forkd/forkd/core/guest/wire
            - github.com/forkd/forkd/core/base/host
            - github.com/forkd/forkd/core/layer
            - github.com/forkd/forkd/core/egress/policy
            - github.com/forkd/forkd/core/base/keyed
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
