"""The chat page, in Chromium. Each run leaves screenshots in pytest's temporary folder."""

import base64
import contextlib
import http.server
import json
import shutil
import threading

import pytest
from browser import SHIFT, Browser
from data import FLASH, GREETING
from PIL import Image
from serving import CHAT, Server, await_true, user

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")

KEY = "s\u00e9same"

# The toy writes only what it was taught, so other answers take its place, a few bytes at a time.
SCRIPTED = """window.fetch = async () => {
  const bytes = new TextEncoder().encode(%s);
  return new Response(new ReadableStream({ start(stream) {
    for (let at = 0; at < bytes.length; at += 997) stream.enqueue(bytes.slice(at, at + 997));
    stream.close();
  }}));
}"""
ENDLESS = """window.realFetch = fetch;
window.fetch = (path, options) =>
  realFetch(path, { ...options, body: options.body.replace("{", '{"ignore_eos": true,') })"""

MARKDOWN = """## Reversing a list

Use **`reversed`** for a *lazy* view, as [the manual](https://example.com/a_(b)) says; \
my_list_name and 2 * 3 * 4 stay as they are.

1. Keep the original:
   ```python
   backwards = items[::-1]  # a copy, which costs as much memory again as the list it is made of

   print("<b>", backwards)
   ```
2. Or change it in place
   - no copy

| Way | Copies |
|---|---|
| `items[::-1]` | yes |
| `items.reverse()` | no |

> 王 and \\*stars\\* are text too.
"""
HOSTILE = """<script>window.hit = 1</script><img src=x onerror="window.hit = 1"></div></article>
[click](javascript:window.hit=1) [data](data:text/html,hi) ![leak](http://x.invalid/leak.png)
[quote](http://x.invalid/"onclick="window.hit=1) &lt;b&gt; <style>body { display: none }</style>

```"><iframe/onload=window.hit=1>
</code></pre><svg onload="window.hit = 1">
```
| <b>a</b> | b |
|-|-|
"""


def stream_of(reasoning, text, end="data: [DONE]\n\n"):
    deltas = [{"reasoning_content": reasoning}]
    deltas += [{"content": text[at : at + 200]} for at in range(0, len(text), 200)]
    chunks = (json.dumps({"choices": [{"delta": delta}]}, ensure_ascii=False) for delta in deltas)
    return "".join(f": keep-alive\n\ndata: {chunk}\n\n" for chunk in chunks) + end


def finish(page):
    page.wait("document.querySelector('article:last-child[aria-busy=false]')")


def say(page, text, stream=None):
    if stream:
        page(SCRIPTED % json.dumps(stream))
    page("document.querySelector('#prompt').focus()")
    page.type(text)
    page.press("Enter")
    finish(page)


def last_request(page):
    return json.loads(page.seen("Network.requestWillBeSent")[-1]["request"]["postData"])


def click(page, selector):
    page(f"document.querySelector({selector!r}).click()")


def activate(page, selector):
    page.tab_back_to(selector)
    page.press("Enter")


def copied_by(page, selector):
    activate(page, selector)
    page.wait("document.activeElement.textContent === 'Copied'")
    page("document.querySelector('#prompt').focus()")
    page.call("Input.dispatchKeyEvent", type="keyDown", commands=["paste"])
    pasted = page.all("#prompt", "value")[0]
    page("document.execCommand('undo')")
    return pasted


def asks_for_the_key(page, server):
    page.wait("document.querySelector('dialog').open")
    page.type("wrong")
    page.press("Enter")
    page.wait("document.querySelector('dialog[open]')?.textContent.includes('refused')")
    page.type(KEY)
    page.press("Enter")
    name = server.json("/v1/models")["data"][0]["id"]
    await_true(lambda: page.all("#model") == [name])


def chats_by_keyboard(page, server):
    page.type("Hello!")
    page.press("Enter")
    finish(page)
    assert page.all(".answer") == [GREETING] and page.all("details", "open") == [False]
    rate, reuse, drafts = page.all(".figures span")
    assert rate.endswith(" tokens/s") and reuse.startswith("0 of ") and "% of drafts" in drafts
    activate(page, "summary")
    assert page.all(".reasoning", "innerText") == [server.chat("Hello!")["reasoning_content"]]
    page.press("Tab")
    page.press("Tab")
    page.press("Enter")
    page.wait("/^[1-9]/.test(document.querySelectorAll('.figures span')[1]?.textContent)")
    finish(page)
    assert page.all(".answer") == [GREETING]

    activate(page, "#new")
    page.type("The passkey is 51234. Remember it.")
    page.press("Enter", SHIFT)
    say(page, "王")
    assert page.all(".prompt") == ["The passkey is 51234. Remember it.\n王"]
    page("document.querySelector('#think').click()")
    say(page, "Hello!")
    sent = last_request(page)
    assert [message["role"] for message in sent["messages"]] == ["user", "assistant", "user"]
    assert page.all("details", "hidden") == [False, True]
    answers = page.all(".answer")
    page.open(server.url)
    assert page.all(".answer") == answers


def lists_and_edits_chats(page, server):
    passkey = "The passkey is 51234. Remember it.\n王"
    assert page.all("nav .title") == [passkey, "Hello!"]
    activate(page, "article:first-child .edit")
    page("document.activeElement.select()")
    page.type("<b>Hello!")
    page.press("Enter")
    finish(page)
    assert last_request(page)["messages"] == [user("<b>Hello!")]
    assert page.all(".prompt") == ["<b>Hello!"]
    activate(page, ".edit")
    page.type(" Again")
    page.press("Enter")
    finish(page)
    assert page.all("nav .title") == ["<b>Hello! Again", passkey, "Hello!"]

    page("window.confirm = () => true")
    click(page, "nav .delete")
    assert not page.all("article")
    page("sessionStorage.removeItem('chat')")  # as in a new tab
    page.open(server.url)
    assert page.all("nav .title") == [passkey, "Hello!"]
    click(page, "nav .title")
    assert page.all(".prompt") == [passkey, "Hello!"]


def sends_settings_and_files(page, server, folder):
    def configure(**values):
        activate(page, "#configure")
        for name, value in values.items():
            page(f"document.querySelector('[name={name}]').value = {json.dumps(value)}")
        click(page, "#settings button")
        page.wait("!document.querySelector('dialog[open]')")

    activate(page, "#new")
    configure(system="Be <brief>.", temperature=0.5, top_k=1, max_tokens=3)
    page("model.add(new Option('other')); model.value = 'other'; model.onchange()")
    files = {
        "<a>.md": "\ufeff```\r\n王\r\n".encode(),
        "wide.txt": "王".encode("utf-16"),
        "unwanted.txt": b"no",
        "photo.png": b"\x89PNG\0",
        "huge.txt": (1 + 2**20) * b"a",
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    page.choose_files("#picker", *(folder / name for name in files))
    page.wait("attached.children.length === 3")
    assert page.all("#problem") == [
        "photo.png cannot be read as a picture. huge.txt is larger than 1 MiB."
    ]
    click(page, "#attached span:last-child button")
    say(page, "Sum up")
    sent = last_request(page)
    assert sent["messages"] == [
        {"role": "system", "content": "Be <brief>."},
        user("File: <a>.md\n````\n```\n王\n````\n\nFile: wide.txt\n```\n王\n```\n\nSum up"),
    ]
    assert [sent.get(key) for key in ("model", "temperature", "top_k", "top_p")] == [
        "other",
        0.5,
        1,
        None,
    ]
    assert page.all(".files span") == ["<a>.md", "wide.txt"]
    assert "Max tokens" in page.all(".note")[0]

    activate(page, "#new")
    configure(system="", temperature="", top_k="", max_tokens="")
    click(page, "nav .title")
    activate(page, ".retry")
    finish(page)
    assert last_request(page) == sent
    page("Storage.prototype.setItem = function () { if (this === localStorage) throw new Error() }")
    say(page, "More")
    assert "not saved" in page.all("#problem")[0]
    page.open(server.url)


def attaches_pictures(page, folder):
    activate(page, "#new")
    for kind in "png", "gif":
        Image.new("RGB", (40, 30), "teal").save(folder / f"a.{kind}")
    page.choose_files("#picker", folder / "a.png", folder / "a.gif")
    page.wait("attached.children.length === 2")
    say(page, "What?")
    png, redrawn, text = last_request(page)["messages"][0]["content"]
    assert (
        base64.b64decode(png["image_url"]["url"].split(",")[1]) == (folder / "a.png").read_bytes()
    )
    assert redrawn["image_url"]["url"].startswith("data:image/jpeg;base64,")
    assert text == {"type": "text", "text": "What?"}
    assert page.all("article img", "naturalWidth") == [40, 40]
    assert "cannot read an image" in page.all(".failure")[0]


def stops_and_explains_failures(page, server):
    activate(page, "#new")
    page(ENDLESS)
    page.type("Hello!")
    page.press("Enter")
    page.wait("document.querySelector('[aria-busy=true] .figures').textContent.includes('/s')")
    assert page.all("#send") == ["Stop"]
    page.press("Escape")
    finish(page)
    assert page.all(".note") == ["Stopped."] and page.all("#send") == ["Send"]
    await_true(lambda: server.metric("requests_abandoned_total") == 1)

    activate(page, ".retry")
    page.wait("document.querySelector('[aria-busy=true] .answer').textContent")
    page.open(server.url)
    assert page.all(".note")[0]  # half an answer does not pass for a whole one

    activate(page, "#new")
    say(page, 4000 * "\U0001f989")
    assert page.all(".failure")[0].startswith("Prompt is too long")
    say(page, "Hello!")
    assert page.all(".answer") == ["", GREETING]
    say(page, "Cut", stream_of("", "Half", end=""))
    assert page.all(".answer")[-1] == "Half" and "connection was lost" in page.all(".note")[-1]
    say(page, "Fail", stream_of("", "", end='data: {"error": {"message": "a <b>NaN"}}\n\n'))
    assert page.all(".note")[-1] == "A <b>NaN."


def never_takes_text_for_html(page):
    activate(page, "#new")
    say(page, HOSTILE, stream_of(HOSTILE, HOSTILE))
    assert page.all(".prompt") == page.all(".reasoning") == [HOSTILE.strip()]
    assert HOSTILE.split("\n")[0] in page.all(".answer")[0]
    tags = "P A FIGURE FIGCAPTION SPAN BUTTON PRE CODE TABLE TR TH"
    assert set(page.all(".answer *", "tagName")) == set(tags.split())
    assert page.all("a", "protocol") == ["http:", "http:"] and not page.all("[onclick]")
    assert page("window.hit") is None
    assert page("try { document.body.innerHTML = 'x' } catch (error) { error.name }") == "TypeError"

    # Unclosed and endless nesting: it must neither hang nor overflow the stack.
    runs = [5000 * mark + "x" for mark in ("> ", "- ", "**a ", "[a](", "`", " ", "_a ")]
    marks = ("/*", '"\\', "'", "`\\", "1")
    runs += [f"```js\n{1000 * mark}\n```" for mark in marks]
    say(page, "More", stream_of("", "\n\n".join(runs) + "\n\nThe end."))
    assert page.all(".answer")[-1].endswith("The end.") and not page.all(".failure")


def shows_markdown(page):
    activate(page, "#new")
    say(page, "Count", stream_of("", "- واحد\n\n> اثنان\n\nThree"))
    assert page.all(".answer > *", "matches(':dir(rtl)')") == [True, True, False]

    activate(page, "#new")
    say(page, "How do I reverse a list?", stream_of("Two ways.", MARKDOWN))
    assert page.all(".answer > *", "tagName") == ["H3", "P", "OL", "FIGURE", "BLOCKQUOTE"]
    assert page.all("strong code") == ["reversed"] and page.all("em, i") == ["lazy"]
    assert page.all("a", "href") == ["https://example.com/a_(b)"]
    assert page.all("ol > li > ul") == ["no copy"] and page.all("td")[1::2] == ["yes", "no"]
    assert page.all("blockquote") == ["王 and *stars* are text too."]
    code = "\n".join(line[3:] for line in MARKDOWN.split("\n")[6:9])
    assert page.all("li pre") == [code]
    assert page.all("pre span", "className") == ["number", "comment", "string"]
    assert page.all("pre .string") == ['"<b>"']
    assert copied_by(page, "figcaption button") == code
    page("delete Navigator.prototype.clipboard")  # as over HTTP to another machine
    assert copied_by(page, ".copy") == MARKDOWN


def fits_a_phone_and_the_dark(page, server, folder):
    ground = "getComputedStyle(document.body).backgroundColor"
    (folder / "desktop.png").write_bytes(page.screenshot())
    light = page(ground)
    page.prefer("dark")
    page.resize(360, 740, is_phone=True)
    page.open(server.url)
    assert page(ground) != light
    assert page.all("html, main", "scrollWidth") == [360, 360]
    assert page.all("#send", "getBoundingClientRect().bottom")[0] < 740
    (folder / "phone-dark.png").write_bytes(page.screenshot())
    for is_shown in True, False:
        page.tap("#menu")
        page.wait(f"chats.checkVisibility() === {json.dumps(is_shown)}")


def works_by_touch(page):
    def distance_from_end():
        page.await_drawing()
        return page("scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight")

    page.resize(360, 400, is_phone=True)  # the keyboard opens
    assert distance_from_end() < 2
    page("scroller.scrollTop -= 10")
    assert distance_from_end() > 8
    page.resize(360, 380, is_phone=True)
    assert distance_from_end() > 28

    page(SCRIPTED % json.dumps(stream_of("", 40 * "A line.\n")))
    page("document.querySelector('#prompt').focus()")
    page.type("One")
    page.press("Enter")
    page.type("two")
    page.tap("#send")
    await_true(lambda: page.all(".prompt")[-1] == "One\ntwo")
    finish(page)
    assert distance_from_end() < 2


class BlankPage(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()


@contextlib.contextmanager
def other_origin():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), BlankPage) as site:
        threading.Thread(target=site.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{site.server_port}"
        site.shutdown()


def answer_to_a_page_of(origin, page, server):
    """The headers make the browser send a preflight."""
    page.open(origin, is_ready="true")
    headers = {"Content-Type": "application/json", "X-Api-Key": KEY.encode().decode("latin-1")}
    body = json.dumps({"messages": [user("Hello!")]})
    options = json.dumps({"method": "POST", "headers": headers, "body": body})
    return page(f"""fetch("{server.url}{CHAT}", {options}).then((response) => response.json())
        .then((result) => result.choices[0].message.content, (error) => error.name)""")


def test_the_page(gloam, tmp_path):
    """One test, since starting a browser costs more than all of its steps."""
    flags = ("--api-key", KEY, "-c", 12000, "--draft", 1, "--allow-origin")
    with (
        other_origin() as allowed,
        other_origin() as stranger,
        Server(gloam, tmp_path, FLASH, *flags, allowed) as server,
    ):
        server.fetch(CHAT, {}, status=401)
        server.headers = {"X-Api-Key": KEY.encode()}
        with Browser(tmp_path / "profile") as page:
            page.resize(1100, 800)
            page.open(server.url)
            asks_for_the_key(page, server)
            chats_by_keyboard(page, server)
            (tmp_path / "chat.png").write_bytes(page.screenshot())
            lists_and_edits_chats(page, server)
            sends_settings_and_files(page, server, tmp_path)
            attaches_pictures(page, tmp_path)
            stops_and_explains_failures(page, server)
            never_takes_text_for_html(page)
            shows_markdown(page)
            fits_a_phone_and_the_dark(page, server, tmp_path)
            works_by_touch(page)
            urls = {event["request"]["url"] for event in page.seen("Network.requestWillBeSent")}
            assert answer_to_a_page_of(allowed, page, server) == GREETING
            n_served = server.metric("requests_finished_total")
            assert answer_to_a_page_of(stranger, page, server) == "TypeError"
            assert server.metric("requests_finished_total") == n_served
    assert all(url.startswith((server.url, "data:")) for url in urls)
    assert not page.seen("Runtime.exceptionThrown")
