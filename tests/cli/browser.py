"""Headless Chromium, driven through its DevTools protocol on a pair of pipes."""

import base64
import json
import subprocess

from serving import await_true

# It reads commands from descriptor 3 and answers on 4. Its sandbox does not start for root.
COMMAND = """exec chromium --headless --remote-debugging-pipe --no-sandbox --disable-gpu \
    --disable-background-networking --disable-component-update --no-first-run \
    --host-resolver-rules='MAP * ~NOTFOUND, EXCLUDE 127.0.0.1' --user-data-dir="$0" \
    3<&0 4>&1 </dev/null >/dev/null 2>&1"""
KEY_CODES = {"Enter": 13, "Escape": 27, "Tab": 9}
SHIFT = 8


class Browser:
    def __init__(self, profile):
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(["sh", "-c", COMMAND, profile], stdin=pipe, stdout=pipe)
        self.unread, self.events, self.session = b"", [], {}
        tab = self.call("Target.createTarget", url="about:blank")
        self.session = self.call("Target.attachToTarget", **tab, flatten=True)
        for domain in "Runtime", "Log", "Network":
            self.call(f"{domain}.enable")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate(timeout=120)

    def call(self, method, **params):
        message = {"id": 1, "method": method, "params": params, **self.session}
        self.process.stdin.write(json.dumps(message).encode() + b"\0")
        self.process.stdin.flush()
        while True:
            while b"\0" not in self.unread:
                piece = self.process.stdout.read1()
                assert piece, "Chromium has ended"
                self.unread += piece
            text, self.unread = self.unread.split(b"\0", 1)
            message = json.loads(text)
            if "id" in message:
                assert "result" in message, message
                return message["result"]
            self.events.append(message)

    def seen(self, method):
        return [event["params"] for event in self.events if event["method"] == method]

    def __call__(self, script):
        """The value of some JavaScript."""
        done = self.call(
            "Runtime.evaluate", expression=script, returnByValue=True, awaitPromise=True
        )
        assert "exceptionDetails" not in done, done
        return done["result"].get("value")

    def wait(self, script):
        await_true(lambda: self(f"Boolean({script})"))

    def all(self, selector, member="textContent"):
        return self(f"[...document.querySelectorAll({selector!r})].map((node) => node.{member})")

    def open(self, url, is_ready="document.querySelector('#model option, dialog[open]')"):
        self("window.isOld = true")
        self.call("Page.navigate", url=url)
        self.wait(f"!window.isOld && {is_ready}")

    def choose_files(self, selector, *paths):
        found = self.call("Runtime.evaluate", expression=f"document.querySelector({selector!r})")
        files = [str(path) for path in paths]
        self.call("DOM.setFileInputFiles", files=files, objectId=found["result"]["objectId"])

    def resize(self, width, height, is_phone=False):
        size = {"width": width, "height": height, "deviceScaleFactor": 1 + is_phone}
        self.call("Emulation.setDeviceMetricsOverride", **size, mobile=is_phone)
        self.call("Emulation.setTouchEmulationEnabled", enabled=is_phone)

    def prefer(self, scheme):
        feature = {"name": "prefers-color-scheme", "value": scheme}
        self.call("Emulation.setEmulatedMedia", features=[feature])

    def type(self, text):
        self.call("Input.insertText", text=text)

    def press(self, key, modifiers=0):
        event = {"key": key, "windowsVirtualKeyCode": KEY_CODES[key], "modifiers": modifiers}
        self.call("Input.dispatchKeyEvent", type="keyDown", text="\r" * (key == "Enter"), **event)
        self.call("Input.dispatchKeyEvent", type="keyUp", **event)

    def tap(self, selector):
        box = self.all(selector, "getBoundingClientRect().toJSON()")[0]
        middle = {"x": box["x"] + box["width"] / 2, "y": box["y"] + box["height"] / 2}
        self.call("Input.dispatchTouchEvent", type="touchStart", touchPoints=[middle])
        self.call("Input.dispatchTouchEvent", type="touchEnd", touchPoints=[])

    def await_drawing(self):
        self("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def tab_back_to(self, selector):
        for _ in range(20):
            self.press("Tab", SHIFT)
            if self(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"the keyboard does not reach {selector}")

    def screenshot(self):
        return base64.b64decode(self.call("Page.captureScreenshot")["data"])
