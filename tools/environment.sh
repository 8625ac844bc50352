#!/usr/bin/env bash
# Build one of the large environments in $TORCHPORT_ENVS, or bring it up to date in place.
#
#   xla       Python 3.11 with torch-xla, which needs an older torch than the other tests run on
#   tf1       Python 3.7 with TensorFlow 1.15 and the original libraries
#   tf2       Python 3.11 with current TensorFlow
#   sparseml  Python 3.9 with SparseML's PyTorch side
#   oldest    Python 3.11 with the lower bound of each dependency
#   newest    Python 3.14 with the newest release of each
set -euo pipefail

name=${1:-}
project=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
home=${TORCHPORT_ENVS:-$HOME/.cache/torchport}
environment=$home/$name
python=$environment/bin/python

fail() {
    echo "$0: $*" >&2
    exit 1
}

case $name in
    xla | tf2 | oldest) version=3.11 ;;
    newest) version=3.14 ;;
    tf1) version=3.7 ;;
    sparseml) version=3.9 ;;
    *) fail "give one of xla, tf1, tf2, sparseml, oldest and newest" ;;
esac

is_wanted_python() {
    "$1" -c "import sys; sys.exit('%d.%d' % sys.version_info[:2] != '$version')" 2>/dev/null
}

# Prints an interpreter of the wanted version: from pyenv, the PATH, or else conda-forge.
find_python() {
    local conda=$home/python$version candidate
    for candidate in "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python \
        "python$version" python3 "$conda/bin/python"; do
        if is_wanted_python "$candidate"; then
            echo "$candidate"
            return
        fi
    done
    command -v micromamba >/dev/null ||
        fail "$name needs Python $version. Install it, or install micromamba to have it fetched."
    micromamba create --yes --quiet --prefix "$conda" --override-channels --channel conda-forge \
        "python=$version" pip >&2 || fail "micromamba could not install Python $version."
    echo "$conda/bin/python"
}

# Prints what to install. The project itself stays out, so that every checkout can use the result.
list_requirements() {
    case $name in
        xla) cat "$project/tools/requirements-xla.txt" && list_dependencies ;;
        oldest) list_dependencies | sed 's/>=/==/' ;;
        newest) list_dependencies && date '+# Looked up anew each week: %G-%V' ;;
        *) cat "$project/tools/requirements-$name.txt" ;;
    esac
}

list_dependencies() {
    "$python" - "$project/pyproject.toml" <<'END'
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
print(*project["dependencies"], *project["optional-dependencies"]["test"], sep="\n")
END
}

list_constraints() {
    if [[ $name == xla ]]; then
        grep -v '^torch==' "$project/constraints.txt"
    fi
}

# torch-xla links to libpython, which the loader does not find for a Python of pyenv's or conda's.
# It does look beside torch-xla's extension.
link_libpython() {
    "$python" - <<'END'
import sysconfig
from pathlib import Path
library = Path(sysconfig.get_config_var("LIBDIR"), "libpython3.11.so.1.0")
link = Path(sysconfig.get_path("platlib"), "torch_xla", "lib", library.name)
if library.exists() and not link.exists():
    link.parent.mkdir(exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(library)
END
}

mkdir -p "$home"
if command -v flock >/dev/null; then # two checkouts may ask at once
    exec 9>"$environment.lock"
    flock 9
fi
if ! is_wanted_python "$python" || [[ ! -e $environment/bin/pip ]]; then
    base=$(find_python)
    rm -f "$environment"/bin/python* # links to an interpreter that has gone, which venv would keep
    "$base" -m venv "$environment"
fi

inputs=$(list_requirements && list_constraints && cksum <"${BASH_SOURCE[0]}")
stamp=$environment/installed
[[ -f $stamp && $(<"$stamp") == "$inputs" ]] && exit

echo "Installing into $environment" >&2
rm -f "$stamp"
list_requirements >"$environment/requirements.txt"
list_constraints >"$environment/constraints.txt"
install=("$python" -m pip install --quiet --disable-pip-version-check
    --requirement "$environment/requirements.txt" --constraint "$environment/constraints.txt")
case $name in
    xla)
        "${install[@]}"
        link_libpython
        ;;
    oldest) "${install[@]}" ;;
    newest) "${install[@]}" --upgrade --upgrade-strategy eager ;;
    tf1) "${install[@]}" --no-deps ;;
    tf2 | sparseml) "${install[@]}" ;;
esac
echo "$inputs" >"$stamp"
