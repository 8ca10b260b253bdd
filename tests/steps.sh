# shellcheck shell=bash
# What tests/run, .ci/run and python/build-wheel share. All work from the repository's root.

PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin

need_debian_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "This is not Debian: going on as if these were installed: $*" >&2
    return
  fi
  local package missing=() as_root=()
  for package; do
    if [[ $(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>&1) != installed ]]; then
      missing+=("$package")
    fi
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Installs into .deps/venv.
need_python_packages() {
  [[ -x .deps/venv/bin/pip ]] || python3 -m venv .deps/venv
  .deps/venv/bin/pip install --quiet --disable-pip-version-check "$@"
}

# Installs from conda-forge into the directory $1, unless that has been done.
need_conda_packages() {
  [[ -e $1/.installed ]] && return
  micromamba create --yes --quiet --prefix "$PWD/$1" --override-channels --channel conda-forge "${@:2}"
  touch "$1/.installed"
}

# Ends a step that cannot run here, with the reason.
skip() {
  echo "Skipped: $1"
  exit 77
}

# Calls the function step_NAME for each argument, going on after a failure, and prints the results.
run_steps() {
  local name start status results=() failed=0
  for name; do
    if [[ $(type -t "step_$name") != function ]]; then
      echo "There is no step '$name'. The steps are: $(compgen -A function step_ | cut -c6- | xargs)" >&2
      return 2
    fi
  done
  for name; do
    echo "== $name"
    start=$SECONDS
    # Not in a condition, where bash would ignore -e all through the step.
    set +e
    (
      set -e
      "step_$name"
    )
    status=$?
    set -e
    case $status in
      0) status=passed ;;
      77) status=skipped ;;
      *) status=FAILED failed=1 ;;
    esac
    results+=("$(printf '%-14s %-7s %4d s' "$name" $status $((SECONDS - start)))")
  done
  printf '%s\n' '' "${results[@]}"
  return $failed
}
