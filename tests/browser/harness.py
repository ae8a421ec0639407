"""Real servers on loopback, and a real browser to look at them."""

import contextlib
import json
import os
import pathlib
import secrets
import shutil
import subprocess
import sys
import time

import nbformat
from playwright import sync_api

ROOT = pathlib.Path(__file__).parents[2]
PATIENCE = 120  # Seconds. Nothing waits this long unless it has failed.

_SETTINGS = {
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false"},
    "docmanager-extension/plugin": {"autosave": False},
}


@contextlib.contextmanager
def chromium():
    """A headless browser: the one on PATH or, with none, Playwright's own."""
    path = next(
        filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
    )
    sync_api.expect.set_options(timeout=1000 * PATIENCE)
    with (
        sync_api.sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=path) as browser,
    ):
        yield browser


@contextlib.contextmanager
def running(command, log, **options):
    """A process that writes to the file `log`, and ends with the block."""
    with open(log, "w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options)
    try:
        yield process
    finally:
        process.terminate()
        try:
            process.wait(20)
        except subprocess.TimeoutExpired:
            process.kill()


def wait_for(found, process, log):
    """What `found()` gives once that is true. It fails if the process ends first."""
    deadline = time.monotonic() + PATIENCE
    while not (result := found()):
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()
        time.sleep(0.1)
    return result


class Lab:
    """JupyterLab on a free port, serving `folder`, and with all its settings under `home`."""

    def __init__(self, browser, folder, url, token):
        self.browser, self.folder, self.url, self.token = browser, folder, url, token

    @classmethod
    @contextlib.contextmanager
    def start(cls, browser, home):
        folder, token, log = home / "notebooks", secrets.token_hex(16), home / "lab.log"
        folder.mkdir()
        for name, settings in _SETTINGS.items():
            file = home / "settings" / "@jupyterlab" / f"{name}.jupyterlab-settings"
            file.parent.mkdir(parents=True)
            file.write_text(json.dumps(settings))
        env = os.environ | {
            "PYTHONPATH": str(ROOT),
            "IPYTHONDIR": str(home / "ipython"),
            "JUPYTER_CONFIG_DIR": str(home / "config"),
            "JUPYTER_DATA_DIR": str(home / "data"),
            "JUPYTER_RUNTIME_DIR": str(home / "runtime"),
            "JUPYTER_TOKEN": token,
            "JUPYTERLAB_SETTINGS_DIR": str(home / "settings"),
            "JUPYTERLAB_WORKSPACES_DIR": str(home / "workspaces"),
        }
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", "--port=0", "--LabApp.expose_app_in_browser=True"),
            *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        ]
        with running(command, log, cwd=folder, env=env) as process:
            files = lambda: [f.read_text() for f in home.glob("runtime/jpserver-*.json")]  # noqa: E731
            info = wait_for(lambda: "".join(files()), process, log)
            yield cls(browser, folder, json.loads(info)["url"], token)

    @contextlib.contextmanager
    def open(self, source=(), **page_options):
        """A `Notebook` with a kernel of its own, from a path or from the code of its cells."""
        if isinstance(source, os.PathLike):
            content = nbformat.read(source, as_version=4)
        else:
            content = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, source)])
        content.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        file = self.folder / f"{secrets.token_hex(4)}.ipynb"
        nbformat.write(content, file)
        options = {"viewport": {"width": 1280, "height": 1100}, **page_options}
        with self.browser.new_context(**options) as context:
            context.set_default_timeout(1000 * PATIENCE)
            notebook = Notebook(context.new_page(), file)
            notebook.page.goto(f"{self.url}lab/workspaces/{file.stem}?token={self.token}")
            notebook.connect()
            yield notebook
            notebook.evaluate("await panel.sessionContext.shutdown()")


class Notebook:
    """One notebook that is open in a page. `errors` holds the page's uncaught exceptions.

    `printed` is what the last cell printed. The page may draw that some time after the cell ends.
    """

    def __init__(self, page, file):
        self.page, self.file, self.errors, self.printed = page, file, [], ""
        page.on("pageerror", lambda error: self.errors.append(error.stack or error.message))

    def evaluate(self, script, argument=None):
        """Run JavaScript with `app`, the notebook's `panel`, and `argument` in scope."""
        return self.page.evaluate(
            "async (argument) => { const app = window.jupyterapp;"
            f"const panel = window.notebookPanel; {script} }}",
            argument,
        )

    def connect(self):
        self.page.wait_for_function("window.jupyterapp")
        self.evaluate(
            """await app.restored;
            const opened = await app.commands.execute("docmanager:open", { path: argument });
            window.notebookPanel = opened;
            app.shell.collapseLeft();
            await opened.context.ready;
            await opened.sessionContext.ready;
            await opened.sessionContext.session.kernel.info;""",
            self.file.name,
        )

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def run(self, code=None, index=None):
        """Run a new cell with this code, or the cell at `index`, and give its output area."""
        index, outputs = self.evaluate(
            """const { sharedModel } = panel.model;
            let [source, index] = argument;
            if (index === null) index = panel.model.cells.length;
            const cell = { cell_type: "code", source, metadata: { trusted: true } };
            if (source !== null) sharedModel.insertCell(index, cell);
            panel.content.activeCellIndex = index;
            await app.commands.execute("notebook:run-cell");
            return [index, sharedModel.cells[index].toJSON().outputs];""",
            [code, index],
        )
        _raise_any(outputs)
        self.printed = "".join(out["text"] for out in outputs if out.get("name") == "stdout")
        return self.cell(index).locator(".jp-OutputArea")

    def wait_until(self, condition):
        """Wait for Python to be true in the kernel, whose other threads may still be at work."""
        self.run(
            "import gc, time\n"
            f"deadline = time.monotonic() + {PATIENCE}\n"
            f"while not ({condition}):\n"
            "    assert time.monotonic() < deadline\n"
            "    time.sleep(0.1), gc.collect()"
        )

    def start(self, code):
        """As `run` for a new cell, but without waiting for it to end."""
        index = self.evaluate(
            """const index = panel.model.cells.length;
            panel.model.sharedModel.insertCell(index, { cell_type: "code", source: argument });
            panel.content.activeCellIndex = index;
            app.commands.execute("notebook:run-cell");
            return index;""",
            code,
        )
        return self.cell(index).locator(".jp-OutputArea")

    def interrupt(self):
        self.evaluate("await panel.sessionContext.session.kernel.interrupt()")

    def run_all(self):
        self.evaluate('await app.commands.execute("notebook:run-all-cells")')
        for cell in self.evaluate("return panel.model.toJSON().cells"):
            _raise_any(cell.get("outputs", ()))

    def second_view(self):
        """The output of "Create New View for Cell Output", for the cell that was run last."""
        self.evaluate('await app.commands.execute("notebook:create-output-view")')
        return self.page.locator(".jp-LinkedOutputView")

    def restart(self):
        self.evaluate("await panel.sessionContext.restartKernel()")

    def save(self):
        """The notebook as it is on disk after saving."""
        self.evaluate("await panel.context.save()")
        return nbformat.read(self.file, as_version=4)

    def reopen(self, trusted=True):
        """Save it and load the page again. Untrusted, it is as a colleague's notebook would be."""
        content = self.save()
        if not trusted:
            content.metadata.title = secrets.token_hex(4)  # Its signature no longer fits.
            nbformat.write(content, self.file)
        self.page.reload()
        self.connect()

    def theme(self, name):
        """Switch to the theme "Light" or "Dark"."""
        theme = f"JupyterLab {name}"
        self.evaluate(
            'await app.commands.execute("apputils:change-theme", { theme: argument })', theme
        )
        self.page.wait_for_selector(f'body[data-jp-theme-name="{theme}"]', state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


def _raise_any(outputs):
    for output in outputs:
        assert output["output_type"] != "error", "\n".join(output["traceback"])
