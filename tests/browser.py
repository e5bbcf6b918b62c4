"""Render HTML reports in headless Chromium, with background networking disabled."""

import base64
import json
import os
import re
import select
import shutil
import subprocess
from contextlib import contextmanager
from html import escape, unescape

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
needs_chromium = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not on the PATH")
CHROMIUM_FLAGS = [
    *("headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync"),
    *("disable-background-networking", "disable-component-update"),
    *(["no-sandbox"] if os.geteuid() == 0 else []),
]
TIMEOUT_SECONDS = 120
OVERFLOW_SCRIPT = """<script>onload = () => {
  const isBroken = cell => {
    const text = cell.ownerDocument.createRange();
    text.selectNodeContents(cell);
    return /^[\\d.−]+$/.test(cell.textContent) && text.getClientRects().length > 1;
  };
  const boxes = [...document.querySelectorAll("iframe")].flatMap(frame =>
    [...frame.contentDocument.querySelectorAll("html, .scroll, th, td")].map(box => [
      `${frame.title} at ${frame.width} px: ${box.closest("figure")?.id ?? "the page"}`,
      box.scrollWidth > box.clientWidth + 1 || (box.matches("td.number") && isBroken(box)),
    ]));
  const wide = new Set(boxes.filter(box => box[1]).map(box => box[0]));
  document.body.textContent = JSON.stringify({measured: boxes.length, wide: [...wide]});
}</script>"""


def render_dom(report_path, scratch_directory):
    """Return the DOM of an HTML file after it has loaded."""
    flags = [
        f"--{flag}"
        for flag in [*CHROMIUM_FLAGS, "dump-dom", f"user-data-dir={scratch_directory}/profile"]
    ]
    command = [CHROMIUM, *flags, report_path.as_uri()]
    return subprocess.run(command, capture_output=True, check=True, timeout=300).stdout.decode()


def find_overflowing_elements(report_paths, scratch_directory, widths=(1200, 500)):
    """Return the elements that overflow horizontally or wrap a number, at each width in pixels."""
    frames = [
        f'<iframe title="{report_path.parent.name}" width="{width}" height="900" '
        f'srcdoc="{escape(report_path.read_text("utf-8"))}"></iframe>'
        for report_path in report_paths
        for width in widths
    ]
    (frames_path := scratch_directory / "frames.html").write_text(
        f'<meta charset="utf-8">{OVERFLOW_SCRIPT}{"".join(frames)}', "utf-8"
    )
    measurement = json.loads(
        unescape(re.search("<body>(.*)</body>", render_dom(frames_path, scratch_directory))[1])
    )
    assert measurement["measured"] > len(frames)
    return measurement["wide"]


class BrowserPage:
    """A Chromium tab, controlled through the DevTools protocol on a pair of pipes."""

    def __init__(self, process):
        self.process, self.buffer, self.request_id, self.session = process, b"", 0, {}
        self.events = []
        target = self.send_command("Target.createTarget", url="about:blank")
        self.session = self.send_command("Target.attachToTarget", **target, flatten=True)
        for domain in ("Page", "Runtime", "Network"):
            self.send_command(f"{domain}.enable")

    def send_command(self, method, **parameters):
        self.request_id += 1
        request = {"id": self.request_id, "method": method, "params": parameters, **self.session}
        self.process.stdin.write(json.dumps(request).encode() + b"\0")
        self.process.stdin.flush()
        while (message := self._read_message()).get("id") != self.request_id:
            pass
        assert "error" not in message, message
        return message["result"]

    def load_file(self, path, width=1200):
        """Open `path` in a window of `width` pixels, and wait for its load event."""
        metrics = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.send_command("Emulation.setDeviceMetricsOverride", **metrics)
        self.events.clear()
        self.send_command("Page.navigate", url=path.as_uri())
        while not self.get_events("Page.loadEventFired"):
            self._read_message()

    def evaluate_script(self, expression):
        """Return the value of a JavaScript expression, after awaiting it if it is a promise."""
        response = self.send_command(
            "Runtime.evaluate", expression=expression, awaitPromise=True, returnByValue=True
        )
        assert "exceptionDetails" not in response, response
        return response["result"].get("value")

    def get_events(self, method):
        """Return the parameters of each `method` event since the last `load_file`."""
        return [event["params"] for event in self.events if event["method"] == method]

    def save_screenshot(self, path):
        """Save the whole page as a PNG file."""
        clip = self.send_command("Page.getLayoutMetrics")["cssContentSize"] | {"scale": 1}
        image = self.send_command("Page.captureScreenshot", clip=clip, captureBeyondViewport=True)
        path.write_bytes(base64.b64decode(image["data"]))

    def _read_message(self):
        while b"\0" not in self.buffer:
            is_ready = select.select([self.process.stdout], [], [], TIMEOUT_SECONDS)[0]
            assert is_ready, f"Chromium sent no message within {TIMEOUT_SECONDS} s"
            content = os.read(self.process.stdout.fileno(), 1 << 20)
            assert content, "Chromium exited"
            self.buffer += content
        content, _, self.buffer = self.buffer.partition(b"\0")
        if "method" in (message := json.loads(content)):
            self.events.append(message)
        return message


@contextmanager
def open_browser_page(scratch_directory):
    """Start Chromium, and yield a `BrowserPage`."""
    flags = [*CHROMIUM_FLAGS, "remote-debugging-pipe", f"user-data-dir={scratch_directory}/profile"]
    flags.append("hide-scrollbars")  # A screenshot would lose a scrollbar's width at its edge.
    # Chromium reads commands from file descriptor 3, and writes responses to 4.
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM]
    with subprocess.Popen(
        [*command, *(f"--{flag}" for flag in flags)], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as process:
        try:
            yield BrowserPage(process)
        finally:
            process.terminate()
