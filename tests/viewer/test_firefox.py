"""The viewer in Firefox, driven through WebDriver BiDi, because Playwright requires its own patched build."""

import itertools
import json
import re
import subprocess

import numpy as np
import pytest
from websockets.sync.client import connect

from avsal_torch import load_result
from tests.viewer.helpers import compute_expected_alpha, decode_alpha, require_executable, serve_paths

WAIT_UNTIL_SCRIPT = """(async () => {
  for (let attempt = 0; attempt < 600; attempt++) {
    try { if (%s) return true; } catch {}
    await new Promise((resolve) => setTimeout(resolve, 50));
  }
  return false;
})()"""


class FirefoxSession:
    def __init__(self, socket):
        self.socket, self.request_ids = socket, itertools.count()
        self.send_command("session.new", capabilities={})
        self.tab = self.send_command("browsingContext.create", type="tab")["context"]

    def send_command(self, method, **params):
        self.socket.send(json.dumps({"id": next(self.request_ids), "method": method, "params": params}))
        response = json.loads(self.socket.recv(60))
        assert response["type"] == "success", response
        return response["result"]

    def open_url(self, url):
        self.send_command("browsingContext.navigate", context=self.tab, url=url, wait="complete")

    def evaluate_script(self, script):
        target = {"context": self.tab}
        response = self.send_command(
            "script.evaluate", expression=script, target=target, awaitPromise=True, userActivation=True
        )
        assert response["type"] == "success", response
        return response["result"].get("value")

    def wait_until(self, condition):
        assert self.evaluate_script(WAIT_UNTIL_SCRIPT % condition), condition


@pytest.fixture
def firefox(tmp_path):
    # Without an audio output device, Firefox does not play a video that has an audio track.
    (tmp_path / "user.js").write_text('user_pref("media.cubeb.force_null_context", true);')
    executable = require_executable("firefox-esr", "firefox")
    command = [executable, "--headless", "--remote-debugging-port=0", "--profile", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            url = next(filter(None, (re.search(r"ws://\S+", line) for line in process.stderr)))[0]
            with connect(f"{url}/session", max_size=None, proxy=None) as socket:
                yield FirefoxSession(socket)
        finally:
            process.kill()


def test_report_and_served_study_play_and_render_maps(firefox, project_directory):
    expected = compute_expected_alpha(load_result(project_directory / "mms" / "clip1.npz").saliency[49])
    with serve_paths(project_directory / "mms", project_directory / "sr") as url:
        for index_url in ((project_directory / "mms" / "index.html").as_uri(), url):
            firefox.open_url(index_url)
            firefox.wait_until("document.querySelectorAll('#rows tr')[1].querySelector('img').naturalWidth")
            firefox.open_url(firefox.evaluate_script("document.querySelectorAll('#rows th a')[1].href"))
            firefox.wait_until("document.querySelector('.overlay').dataset.rendered === '0 0 '")
            firefox.evaluate_script("$('points').value = 0; $('gaze').click(); $('play').click()")
            firefox.wait_until("document.querySelector('.overlay').dataset.rendered === '0 49 '")
            rendered = decode_alpha(firefox.evaluate_script("document.querySelector('.overlay').toDataURL()"))
            assert np.abs(rendered - expected).mean() < 0.01
            firefox.wait_until("!document.querySelector('.stale') && $('banner').hidden")
        assert decode_alpha(firefox.evaluate_script("document.querySelector('.frame').toDataURL()")).min() == 1
