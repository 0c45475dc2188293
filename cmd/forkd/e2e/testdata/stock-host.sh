#!/bin/sh
# Runs as root on Debian 13 in the lab. The working directory has the clones old/ and new/, and the blocks of the guides in docs/.
set -eux
stage=$PWD
follow() { (cd "$stage/$1" && sh -ex "$stage/docs/$2"); }
download() { mkdir -p "$1" && cp -rs "$stage/assets" "$stage/blobs" "$1"; }
# shellcheck disable=SC2016 # the inner shell expands it
await_service() { timeout 300 sh -c 'until grep -qs "\"pid\": *$(systemctl show --value -p MainPID forkd)\b" /var/lib/forkd/daemon.json; do sleep 1; done'; }
remembers() { [ "$(forkd eval "$1" kept)" = 7 ]; }

as_a_service() {
	download /var/lib/forkd
	install firecracker /usr/local/bin/
	follow old 'Installing the service'
	await_service
	old=$(forkd fork --memory-limit-mib 1024)
	forkd eval "$old" 'kept = 7'

	follow new 'Upgrading the service'
	await_service
	remembers "$old"
	follow new 'Replacing the unit'
	remembers "$old"

	follow new 'Turning on TLS'
	follow new 'Adding a tenant' | grep '^6\.'
	[ ! -e /var/lib/forkd/daemon.log ] # no command has started a daemon of its own
	remembers "$(forkd fork "$old")"
	# That is what lets a systemd before 254 start the service again.
	[ -z "$(cat "/sys/fs/cgroup$(systemctl show --value -p ControlGroup forkd)/cgroup.subtree_control")" ]
	follow new 'Uninstalling the service'
	[ "$(pgrep -c 'forkd$|firecracker')" = 0 ]
	rm /usr/local/bin/firecracker
}

as_user() { runuser --user user -- env PATH="$stage/new/bin:$PATH" FORKD_POOL_SIZE=0 FORKD_FIRECRACKER_RELEASES=http://127.0.0.1:8000 "$@"; }

as_a_plain_user() {
	# It has no release at first, so that the user gets QEMU.
	mkdir /srv/releases
	python3 -m http.server --bind 127.0.0.1 --directory /srv/releases 8000 >/dev/null 2>&1 &
	as_user forkd doctor | grep 'usermod -aG kvm'
	download /home/user/.local/share/forkd
	chown -hR user /home/user
	# A guest would take many minutes to boot, emulated within the lab's emulation.
	as_user forkd start
	as_user forkd logs | grep 'guests are emulated'
	USER=user follow new 'Using KVM'
	as_user forkd stop --kill
	as_user sh -e "$stage/docs/Checking the host" | tee /dev/stderr | grep -c -E '^ok +(hypervisor +qemu 10|isolation +kvm|pause)' | grep -x 3
	id=$(as_user forkd fork)
	as_user forkd eval "$id" 'kept = 7'
	as_user forkd stop
	[ "$(as_user forkd eval "$(as_user forkd fork "$id")" kept)" = 7 ]

	as_user forkd stop --kill
	ln -s "$stage/download" /srv/releases
	as_user sh -e "$stage/docs/Checking the host" | tee /dev/stderr | grep -c -E '^ok +(hypervisor +firecracker|pause)' | grep -x 2
	as_user env PYTHONPATH="$stage/python" python3 "$stage/README.py" | grep -E "^\[('[0-9.]+',? ?){4}\]$"
	as_user sh -e "$stage/docs/Upgrading and uninstalling"
	[ ! -e /home/user/.local/share/forkd ]
}

# What udev and the distribution's defaults would do.
chgrp kvm /dev/kvm
chmod 660 /dev/kvm
chmod 666 /dev/net/tun /dev/fuse
mount -t securityfs securityfs /sys/kernel/security
apparmor_parser --replace --skip-cache /etc/apparmor.d
sysctl kernel.yama.ptrace_scope=1
forkd systemd
rm /usr/local/bin/forkd
hash -r
"$1"
