# Sourced by the other scripts, with $root set to the clone's real path.

# need_venv run|dev PROGRAM: makes sure that .venv is current and has PROGRAM. Starts no Python when it is.
need_venv() {
  local stamp=$root/.venv/stamps/$1
  if [[ -x $root/.venv/bin/$2 && -x $root/.venv/bin/python ]]; then
    # An environment that someone made by hand is theirs: use it and never change it.
    [[ -d $root/.venv/stamps ]] || return 0
    if [[ -f $stamp && $(<"$stamp") == "$root"$'\n'"$(cat "$root/requirements.lock" "$root/pyproject.toml")" ]]; then
      # Where Python may not write bytecode, edited sources would be compiled anew at every start.
      [[ -n ${PYTHONDONTWRITEBYTECODE:-} && -n $(find "$root/psync" -name '*.py' -newer "$stamp") ]] || return 0
    fi
  fi
  python3 -I "$root/scripts/make_venv.py" "$1" >&2
}
