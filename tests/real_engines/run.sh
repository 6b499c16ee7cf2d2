#!/bin/sh
# run.sh PYTHON FOLDER [pytest's arguments]: tests against the engines that install.sh put in FOLDER.
set -eu
python=$1
export SMG_TEST_ENGINES="$2"
shift 2
$python -m tests.real_engines.launch
# Some engines listen on every interface whatever they are told, so they get a network that has only loopback.
HF_HUB_OFFLINE=1 exec unshare --net --map-root-user sh -c 'ip link set lo up && exec "$@"' sh \
    $python -m pytest tests/real_engines --timeout 1200 "$@"
