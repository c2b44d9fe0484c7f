#!/bin/sh
# Builds an environment in which SGLang runs on a CPU. Usage: setup.sh FOLDER
set -eu
venv=$1
here=$(dirname "$0")

"${PYTHON:-python3}" -m venv "$venv"
"$venv/bin/python" -m pip install -q -r "$here/requirements.txt"
# Their own requirements would replace torch with a CUDA build.
"$venv/bin/python" -m pip install -q --no-deps \
    sglang==1.0.1 xgrammar==0.2.9 compressed-tensors==0.18.0 torchvision==0.28.0
"$venv/bin/python" -m pip install -q --no-deps -e "$here/../../.."
