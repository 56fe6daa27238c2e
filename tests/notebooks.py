"""A real IPython kernel, reached through files in a folder and no TCP port."""

import ast
import contextlib
import re
import sys
import tempfile
import textwrap
from dataclasses import dataclass, field

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec
from launching import environment

PATIENCE_S = 180


@dataclass
class Output:
    stdout: str = ""
    stderr: str = ""
    error: str | None = None  # the exception's name
    traceback: str = ""
    displays: list[str] = field(default_factory=list)


class Kernel:
    def __init__(self, manager, client, folder):
        self.manager, self.client, self.folder = manager, client, folder

    def attempt(self, cell, interrupt_at=None):
        """Run a cell, and interrupt the kernel once it has printed `interrupt_at`."""
        output = Output()

        def hear(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                name = content["name"]
                setattr(output, name, getattr(output, name) + _uncoloured(content["text"]))
                if interrupt_at and interrupt_at in content["text"]:
                    self.manager.interrupt_kernel()
            elif kind == "error":
                output.error = content["ename"]
                output.traceback = _uncoloured("\n".join(content["traceback"]))
            elif kind in ("display_data", "update_display_data"):
                output.displays.append(content["data"]["text/plain"])

        self.client.execute_interactive(
            textwrap.dedent(cell), output_hook=hear, timeout=PATIENCE_S, stop_on_error=False
        )
        return output

    def run(self, cell):
        output = self.attempt(cell)
        assert output.error is None, output.traceback
        return output

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr({expression}))").stdout)


def _uncoloured(text):
    return re.sub(r"\x1b\[[0-9;]*m", "", text)


class _ThisPython(KernelManager):
    """Whatever kernels the user has installed."""

    @property
    def kernel_spec(self):
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, language="python")


@contextlib.contextmanager
def started():
    with tempfile.TemporaryDirectory() as folder:  # pytest's are too long for a socket's path
        manager = _ThisPython(
            transport="ipc", ip=f"{folder}/socket", connection_file=f"{folder}/kernel.json"
        )
        own = {"IPYTHONDIR": f"{folder}/ipython", "OMP_NUM_THREADS": "1"}
        # Under pytest, ipykernel would leave the process's own output streams alone.
        manager.start_kernel(cwd=folder, env=environment({**own, "PYTEST_CURRENT_TEST": None}))
        client = manager.client()
        try:
            client.start_channels()
            client.wait_for_ready(PATIENCE_S)
            yield Kernel(manager, client, folder)
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
