package cli

// examples has those of each verb's help. A test parses every line.
var examples = map[string]string{
	"forkd": `forkd run -- python3 -c 'print(6 * 7)'
id=$(forkd fork)
forkd exec $id ls -la /
forkd fork $id -n 10`,

	"run": `forkd run -- python3 -c 'print(6 * 7)'
forkd run app -e DEBUG=1 -- make test`,
	"fork": `id=$(forkd fork)       # from the snapshot python
forkd fork app         # from another snapshot
forkd fork $id -n 10   # from a sandbox, as it is now`,
	"exec": `forkd exec $id ls -la /
forkd exec $id sh -c 'ls / | wc -l'
forkd exec -d $id python3 -m http.server`,
	"shell": `forkd shell $id
forkd shell --tag app   # in a new sandbox`,
	"eval": `forkd eval $id 'np.arange(10).sum()'`,
	"cp": `forkd cp ./app $id:/srv/
forkd cp $id:/srv/app/report.pdf .
git archive HEAD | forkd cp - $id:/srv/app/`,
	"ls": `forkd ls --label customer=acme`,
	"kill": `forkd kill $id
forkd rm --all`,
	"build": `forkd build --tag app
forkd build -f ci/forkd.yaml
forkd build -f compose.yaml --tag stack`,
	"images": `forkd images`,
	"ui":     `forkd ui --no-browser`,

	"ps":      `forkd ps $id`,
	"attach":  `forkd attach $id $process`,
	"inspect": `forkd inspect $id`,
	"logs": `forkd logs $id
forkd logs --follow --tail 20`,
	"events":  `forkd events --json`,
	"set":     `forkd set $id --ttl-secs 600 --label name=trainer`,
	"pause":   `forkd pause $id`,
	"resume":  `forkd resume $id`,
	"restart": `forkd restart $id`,

	"branch": `tag=$(forkd branch $id)
forkd branch $id --tag before-upgrade`,
	"rollback": `forkd rollback $id before-upgrade`,
	"log":      `forkd log $id`,
	"undo": `id=$(forkd fork --checkpoints)
forkd exec $id rm -r /usr/share
forkd undo $id`,

	"explore": `forkd explore $id -c 'git apply a.patch' -c 'git apply b.patch' --check 'make test'
forkd explore --repo . -n 4 --allow api.example.com -- agent 'fix the tests'`,
	"adopt":  `forkd adopt $id $winner`,
	"diff":   `forkd diff $id /srv/app | git apply`,
	"merge":  `forkd merge $id $other /srv/app`,
	"outbox": `forkd outbox $id`,

	"snapshot": `forkd snapshot --tag tables --from python --warm 'table = np.arange(10**6)'`,
	"from-image": `forkd from-image python:3.12-slim --tag py312
forkd from-image ./app.tar --tag app`,
	"build-log": `forkd build-log app`,
	"rmi":       `forkd rmi before-upgrade`,
	"pool":      `forkd pool app 8`,
	"pack":      `forkd pack tables -o tables.tar.zst`,
	"unpack":    `forkd unpack tables.tar.zst`,
	"push": `forkd push s3://bucket/team/tables --tag tables
forkd push oci://registry.example/team/tables:v1 --tag tables`,
	"pull": `forkd pull s3://bucket/team/tables`,

	"volume": `forkd volume create data
forkd volume cp ./tables data:/
forkd run --volume data:/data -- ls /data`,
	"volume create": `forkd volume create data`,
	"volume ls":     `forkd volume ls data:/tables`,
	"volume cp":     `forkd volume cp ./tables data:/`,
	"volume clone":  `forkd volume clone data data-copy`,
	"volume rm":     `forkd volume rm data:/tables/old.csv data-copy`,
	"df":            `forkd df`,
	"prune":         `forkd prune --dry-run`,
	"gc":            `forkd gc s3://bucket/team --dry-run`,

	"forward": `forkd forward $id 8000 15432:5432 0:3000   # 0 picks a free port`,
	"denials": `forkd denials $id`,
	"mcp":     `forkd mcp`,
	"e2b":     `eval "$(forkd e2b env)"`,
	"e2b env": `eval "$(forkd e2b env)"`,

	"tenant":         `token=$(forkd tenant create acme)`,
	"tenant create":  `token=$(forkd tenant create acme --max-sandboxes 50 --max-disk-mib 20480)`,
	"tenant set":     `forkd tenant set acme --max-sandboxes 100`,
	"tenant list":    `forkd tenant list`,
	"tenant delete":  `forkd tenant delete acme`,
	"tenant token":   `token=$(forkd tenant token acme)`,
	"tenant tokens":  `forkd tenant tokens acme`,
	"tenant rotate":  `token=$(forkd tenant rotate acme)`,
	"tenant revoke":  `forkd tenant revoke acme $token_id`,
	"tenant share":   `forkd tenant share app`,
	"tenant unshare": `forkd tenant unshare app`,
	"capacity":       `forkd capacity`,
	"nodes":          `forkd nodes`,
	"drain":          `forkd drain --if-cordoned`,

	"setup":   `forkd setup`,
	"serve":   `forkd serve --config /etc/forkd/server.toml`,
	"start":   `forkd start --json`,
	"stop":    `forkd stop --kill`,
	"doctor":  `forkd doctor --smoke`,
	"bench":   `forkd bench`,
	"version": `forkd version`,
}
