"""DTensors and the ring, on two gloo ranks."""

import os

import pytest
from support import ROOT, run_python


def torchrun(*arguments):
    launcher = ("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1")
    paths = filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    done = run_python(
        *launcher,
        "--nproc-per-node=2",
        *arguments,
        env=environment | {"PYTHONFAULTHANDLER": "1"},
        timeout=600,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def test_on_the_cpu():
    assert torchrun("tests/ranks.py", "cpu", "sharded", "ring").count("passed") == 4


@pytest.mark.gpu
@pytest.mark.parametrize("check", ["sharded", "ring", "provider"])
def test_two_ranks_on_one_card(check):
    assert torchrun("tests/ranks.py", "cuda", check).count("passed") == 2


def test_example():
    assert torchrun("examples/several_gpus.py").count("matches one device") == 2
