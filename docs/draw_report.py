"""Runs the first example, and saves the top of its report as report.png. Needs chromium on the PATH."""

import contextlib
import runpy
import shutil
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

DOCS = Path(__file__).resolve().parent
OFFLINE = ["--disable-background-networking", "--disable-component-update", "--host-resolver-rules=MAP * ~NOTFOUND"]

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    run = runpy.run_path(str(DOCS.parent / "examples/own_env.py"), run_name="__main__")["run"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE)
        tab = browser.new_page(viewport={"width": 1000, "height": 800})
        tab.goto((run.path / "report.html").resolve().as_uri())
        tab.screenshot(path=DOCS / "report.png")
