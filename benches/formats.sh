#!/usr/bin/env bash
# Races two servers on a small model in each tensor type, one file at a time.
#
#   formats.sh target/release/xingserve /tmp/peer/bin/llama-server q2_k iq4_xs
set -euo pipefail
here=$(dirname "$0")
model=$(mktemp --suffix .gguf)
trap 'rm -f "$model"' EXIT

for type in "${@:3}"; do
    echo "$type"
    python3 "$here/synth_gguf.py" "$model" --arch deepseek2 --layers 3 --quant "$type" --pure
    python3 "$here/race.py" "$model" "$1" "$2" --workloads prefill decode --rounds "${ROUNDS:-2}"
done
