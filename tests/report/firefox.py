"""Drives a stock Firefox over WebDriver BiDi. Playwright needs a build of its own, which no distribution ships."""

import contextlib
import itertools
import json
import subprocess
import time

from websockets.sync.client import connect

PATIENCE = 60  # seconds
ESCAPE, ENTER = "\ue00c", "\ue007"
_PREFERENCES = {"dom.w3c_touch_events.enabled": 1, "general.smoothScroll": False}


@contextlib.contextmanager
def started(program, profile):
    lines = (f'user_pref("{name}", {json.dumps(value)});\n' for name, value in _PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port", "0"]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        announced = profile / "WebDriverBiDiServer.json"
        server = json.loads(_eventually(lambda: announced.exists() and announced.read_text(), announced))
        with connect(f"ws://{server['ws_host']}:{server['ws_port']}/session", proxy=None) as socket:
            yield Firefox(socket)
    finally:
        process.terminate()
        process.wait()


def _eventually(read, what):
    deadline = time.monotonic() + PATIENCE
    while not (found := read()):
        assert time.monotonic() < deadline, what
        time.sleep(0.05)
    return found


class Firefox:
    """With one tab at a time."""

    def __init__(self, socket):
        self.complaints = []  # the page's errors and console messages
        self._socket, self._ids, self._tab = socket, itertools.count(1), None
        self._send("session.new", capabilities={})
        self._send("session.subscribe", events=["log.entryAdded"])

    def _send(self, method, **params):
        number = next(self._ids)
        self._socket.send(json.dumps({"id": number, "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE))).get("id") != number:
            self.complaints.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def do(self, command, **params):
        return self._send(f"browsingContext.{command}", context=self._tab, **params)

    def open(self, url, width=1280, height=720):
        if self._tab:
            self.do("close")
        self._tab = self._send("browsingContext.create", type="tab")["context"]
        self.do("setViewport", viewport={"width": width, "height": height})
        self.do("navigate", url=url, wait="complete")
        self.wait_for("'drawn' in document.documentElement.dataset")

    def value(self, expression):
        """`$` finds an element."""
        source = f"($ => JSON.stringify(({expression}) ?? null))(text => document.querySelector(text))"
        done = self._send(
            "script.evaluate", expression=source, target={"context": self._tab}, awaitPromise=False
        )
        assert done["type"] == "success", done
        return json.loads(done["result"]["value"])

    def wait_for(self, expression):
        _eventually(lambda: self.value(expression), expression)

    def middle_of(self, selector):
        """Scrolled into view."""
        element = f"$({json.dumps(selector)})"
        self.value(f"{element}.scrollIntoView({{block: 'center'}})")
        box = self.value(f"{element}.getClientRects()[0]")
        return {"x": round(box["x"] + box["width"] / 2), "y": round(box["y"] + box["height"] / 2)}

    def _perform(self, **source):
        self._send("input.performActions", context=self._tab, actions=[source])

    def point(self, selector, pointer="mouse", rise=0):
        """A click or a tap, or with `rise` a swipe upwards."""
        at = self.middle_of(selector)
        path = [{"type": "pointerMove", **at, "y": at["y"] - step} for step in range(0, rise + 1, 20)]
        actions = [
            path[0],
            {"type": "pointerDown", "button": 0},
            *path[1:],
            {"type": "pointerUp", "button": 0},
        ]
        self._perform(type="pointer", id=pointer, parameters={"pointerType": pointer}, actions=actions)

    def press(self, key):
        actions = [{"type": "keyDown", "value": key}, {"type": "keyUp", "value": key}]
        self._perform(type="key", id="keyboard", actions=actions)
