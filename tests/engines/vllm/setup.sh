#!/bin/sh
# Builds an environment in which vLLM runs on a CPU. Usage: setup.sh FOLDER
set -eu
venv=$1
here=$(dirname "$0")

"${PYTHON:-python3}" -m venv "$venv"
pip="$venv/bin/python -m pip install -q --no-compile"
$pip -r "$here/requirements.txt"
# Their own requirements would replace torch with a CUDA build.
$pip --no-deps vllm==0.35.0 xgrammar==0.2.9 compressed-tensors==0.20.1
$pip --no-deps -e "$here/../../.."
