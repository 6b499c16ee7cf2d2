"""The engine as a process."""

import asyncio
import signal
import subprocess
import sys

import psutil
import pytest

from smg.errors import SetupError
from smg.local.launch import launched
from tests.local.clients import CHAT_MODEL, VllmClient, generated

COMMAND = [sys.executable, "-m", "smg.local"]


def test_a_launched_engine_serves_and_then_stops_cleanly(smol):
    async def use():
        async with launched(CHAT_MODEL, "--dialect", "vllm", "--device", "cpu", "--served-model-name", "x") as engine:
            client = VllmClient(engine.url.removeprefix("grpc://"))
            assert client.info().served_model_name == "x"
            assert client.ids([504, 3575], 2) == generated(smol.network, [504, 3575], 2)
            unfinished = client.start([504], 8000, ignore_eos=True)
            next(unfinished)
        assert (engine.process.returncode, await engine.process.stdout.read()) == (0, b"")
        assert unfinished.details() == "The engine is shutting down"

    asyncio.run(use())


def test_an_unloadable_model_is_a_setup_error(tmp_path, capfd):
    async def use():
        async with launched(str(tmp_path / "absent")):
            pass

    with pytest.raises(SetupError, match="status 1"):
        asyncio.run(use())
    assert capfd.readouterr().err.endswith("absent: there is no such folder\n")


def test_cancelling_a_launch_stops_the_child():
    async def use():
        before = set(psutil.Process().children())
        launch = asyncio.create_task(launched(CHAT_MODEL).__aenter__())
        await asyncio.sleep(0.3)
        [child] = set(psutil.Process().children()) - before
        launch.cancel()
        await asyncio.wait([launch])
        assert not child.is_running()

    asyncio.run(use())


@pytest.mark.parametrize("how", ["stdin", signal.SIGINT, signal.SIGTERM])
def test_it_exits_quietly_while_loading(how):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "--model", CHAT_MODEL, "--port", "0", "--exit-with-stdin"], **pipes) as child:
        assert child.stderr.readline().startswith(b"Loading")
        child.stdin.close() if how == "stdin" else child.send_signal(how)
        assert (child.wait(30), child.stdout.read()) == (0, b"")


def test_a_missing_library_names_the_extra():
    code = "import runpy, sys; sys.modules['torch'] = None; runpy.run_module('smg.local', run_name='__main__')"
    result = subprocess.run([sys.executable, "-c", code, "--model", "any"], capture_output=True, text=True)
    [line] = result.stderr.splitlines()
    assert result.returncode == 1 and "torch" in line and "`local` extra" in line


def test_launching_imports_nothing_heavy():
    code = "import sys, smg.local.launch; print(*{'torch', 'transformers', 'numpy', 'grpc'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code]).strip() == b""
