# Runs a command in the directory of Debian's tools, which is $1. This shell has a mount namespace of its own.
set -eu
root=$1
shift
for directory in dev proc sys; do
	mount --rbind "/$directory" "$root/$directory"
done
# mmdebstrap changes the propagation of /, which must be a mount for that.
mount --rbind "$root" "$root"
exec chroot "$root" "$@"
