"""Shell that keeps a role alive on its host while the ssh connection to it drops and comes back.

The role runs in a session of its own, and writes to a file in a private folder under the host's /tmp. A
connection only follows that file, from the byte at which the last one broke off.
"""

NO_CONNECTION = 255  # ssh's own exit status

# Runs on the host. Its arguments are a name for the folder, and then `follow OFFSET SCRIPT ADDRESS`,
# `signal NAME` or `end`.
ON_THE_HOST = r"""
home=/tmp/$1
is_alive() {  # and is no other process with the same id
  [[ -O $home && -s $home/pid ]] && pid=$(<"$home/pid") && grep -qsaF "$home" "/proc/$pid/cmdline"
}
case $2 in
  signal) is_alive && kill -s "$3" -- "-$pid"; exit 0 ;;
  end) is_alive && kill -s TERM -- "-$pid"; [[ -O $home ]] && rm -rf "$home"; exit 0 ;;
esac
offset=$3
if mkdir -m 700 "$home" 2>/dev/null; then
  offset=0
  while IFS= read -rd '' secret; do export "$secret"; done  # by stdin, because `ps` shows arguments
  # systemd does not clear old files out of a folder that is locked.
  # Under ssh, bash would read .bashrc again, which may take longer than the wait for `pid` below.
  (setsid bash --norc -c 'trap : TERM; echo $$ >"$0/pid"; exec 9<"$0"; flock -s 9 2>/dev/null
    bash -c "$1" areal-bus "$2" 9<&-; echo $? >"$0/status"' \
    "$home" "$4" "$5" </dev/null >"$home/output" 2>&1 &)
fi
[[ -O $home ]] || { echo "error: cannot make $home on $HOSTNAME."; exit 1; }
for _ in {1..100}; do [[ -s $home/pid ]] && break; sleep 0.1; done
if is_alive; then tail -c "+$((offset + 1))" -f --pid="$pid" -s 0.2 "$home/output"
else tail -c "+$((offset + 1))" "$home/output"; fi || exit 255
status=$(cat "$home/status" 2>/dev/null) || [[ ! -d $home ]] ||  # `end` removes the folder
  echo "error: the role on $HOSTNAME was killed, or did not start."
exit $((${status:-1} == 255 ? 1 : ${status:-1}))
"""

# Quotes its arguments for any login shell of the Bourne family, which `printf %q` does not.
QUOTED = r"""
quoted() { local word escaped="'\\''"; for word; do printf "'%s' " "${word//\'/"$escaped"}"; done; }
"""

# Runs in the window, which defines `remote`, `script`, `address`, `log`, `patience_s`, and `secrets`, the
# names of the variables that the role needs and no script may hold.
FOLLOW = r"""
print_secrets() {
  local name
  for name in $secrets; do [[ ${!name} ]] && printf '%s=%s\0' "$name" "${!name}"; done
}
follow() {
  local before=$(wc -c <"$log") lost_at= began status
  trap 'remote signal INT </dev/null' INT
  trap 'trap "" HUP TERM; remote end </dev/null &>/dev/null; exit 129' HUP TERM
  while :; do
    began=$SECONDS
    { remote follow $(($(wc -c <"$log") - before)) "$script" "$address" < <(print_secrets) |
      tee -ai "$log"; } </dev/null &
    while wait $!; kill -0 $! 2>/dev/null; do :; done  # a trap ends a wait early
    wait $!
    status=$?
    ((status == 255)) || break
    [[ $lost_at ]] && ((SECONDS - began < 30)) || lost_at=$SECONDS
    ((SECONDS - lost_at < patience_s)) || { echo "No connection for $patience_s s. Giving up."; return 255; }
    echo "The connection is lost. Trying again."
    sleep 1
  done
  trap '' HUP
  remote end </dev/null
  trap - INT HUP TERM
  return $status
}
: >>"$log"
"""
