# Sourced by the scripts beside it. `use_environment NAME EXTRAS` puts .venvs/NAME on the PATH,
# after building it if it is missing or pyproject.toml has changed.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

use_environment() {
    local venv="$root/.venvs/$1" python="${PYTHON:-python3}"
    if ! cmp -s "$root/pyproject.toml" "$venv/built-from"; then
        if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
            echo "expstore needs Python 3.11 or later; name one with PYTHON=python3.11" >&2
            return 1
        fi
        echo "Installing expstore[$2] into .venvs/$1 ..." >&2
        "$python" -m venv --clear "$venv"
        if ! "$venv/bin/python" -m pip install --editable "$root[$2]" >"$venv/install.log" 2>&1; then
            tail -n 30 "$venv/install.log" >&2
            return 1
        fi
        cp "$root/pyproject.toml" "$venv/built-from"
    fi
    export PATH="$venv/bin:$PATH"
}

# Installs what LeRobot needs to load a dataset into .venvs/lerobot, where the tests look for it.
# It pins another PyTorch and PyAV than the tests have, so it cannot be part of their environment.
# The PyAV here brings a version of FFmpeg that torchcodec can use.
use_lerobot() {
    local packages="lerobot==0.4.4 torchcodec==0.11.1 datasets==4.8.5 huggingface_hub==1.33.0
        accelerate==1.16.0 av==18.1.1 dill==0.4.1 httpcore==1.0.9 httpx==0.29.0
        multiprocess==0.70.19 psutil==7.2.2 xxhash==4.1.0"
    local folder="$root/.venvs/lerobot"
    if [[ "$(cat "$folder/installed" 2>/dev/null)" != "$packages" ]]; then
        echo "Installing LeRobot into .venvs/lerobot ..." >&2
        rm -rf "$folder"
        mkdir -p "$folder"
        if ! python -m pip install --no-deps --target "$folder" $packages \
            >"$folder/install.log" 2>&1; then
            tail -n 30 "$folder/install.log" >&2
            return 1
        fi
        echo "$packages" >"$folder/installed"
    fi
}

# Puts Azurite, Microsoft's emulator of Azure's storage, on the PATH. It comes only from npm.
use_azurite() {
    local package=azurite@3.35.0
    local folder="$root/.venvs/${package/@/-}"
    if [[ ! -e "$folder/installed" ]]; then
        if ! command -v npm >/dev/null; then
            echo "There is no npm to install Azurite, without which the tests on az:// skip" >&2
            return
        fi
        echo "Installing $package into .venvs ..." >&2
        mkdir -p "$folder"
        if ! npm install --prefix "$folder" --no-package-lock --no-audit --no-fund --ignore-scripts \
            "$package" >"$folder/install.log" 2>&1; then
            tail -n 30 "$folder/install.log" >&2
            return 1
        fi
        touch "$folder/installed"
    fi
    export PATH="$folder/node_modules/.bin:$PATH"
}
