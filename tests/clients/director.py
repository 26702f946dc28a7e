"""Runs a real agent, with its requests steered so that the toy model plays a part.

`gloam launch` starts this in the agent's place. It puts a proxy between the two, and changes only
the server's address in what the agent is given. The proxy narrows one tool to one call, which it
requires in the first request, and allows only "Done." after it. gloam reads every request, and
writes every byte of the replies.
"""

import http.client
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PLAN = json.loads(os.environ["DIRECTOR_PLAN"])
exchanges = []


def steer(body, is_messages):
    tool = next((t for t in body.get("tools", []) if t.get("name") == PLAN["tool"]), None)
    if tool and isinstance(PLAN["input"], str):
        tool["format"]["definition"] = f"start: {json.dumps(PLAN['input'])}"
    elif tool:
        fields = {name: {"const": value} for name, value in PLAN["input"].items()}
        schema = {"properties": fields, "required": list(fields), "additionalProperties": False}
        tool["input_schema" if is_messages else "parameters"] = {"type": "object", **schema}
    if tool and not exchanges:
        body["tool_choice"] = {
            "type": "tool" if is_messages else tool["type"],
            "name": tool["name"],
        }
    else:
        body["tool_choice"] = {"type": "none"} if is_messages else "none"
        body["guided_choice"] = ["Done."]
    return tool is not None


class Proxy(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_turn = steer(body, "/messages" in self.path)
        del self.headers["Content-Length"]
        gloam = http.client.HTTPConnection("127.0.0.1", self.server.gloam_port)
        gloam.request("POST", self.path, json.dumps(body), dict(self.headers))
        response = gloam.getresponse()
        self.send_response(response.status)
        self.send_header("Content-Type", response.headers["Content-Type"])
        self.end_headers()
        exchange = {"status": response.status, "request": body, "reply": ""}
        if is_turn:
            exchanges.append(exchange)
        for line in response:
            exchange["reply"] += line.decode()
            self.wfile.write(line)


def main():
    given = " ".join([*sys.argv, os.environ.get("ANTHROPIC_BASE_URL", "")])
    address = re.search(r"127\.0\.0\.1:(\d+)", given)
    proxy = ThreadingHTTPServer(("127.0.0.1", 0), Proxy)
    proxy.gloam_port = int(address[1])
    threading.Thread(target=proxy.serve_forever, daemon=True).start()

    def redirect(text):
        return text.replace(address[0], f"127.0.0.1:{proxy.server_port}")

    if sys.argv[1] == "--settings":
        Path(sys.argv[2]).write_text(redirect(Path(sys.argv[2]).read_text()))
    command = [PLAN["program"], *map(redirect, sys.argv[1:])]
    environment = {name: redirect(value) for name, value in os.environ.items()}
    status = subprocess.run(command, env=environment, check=False).returncode
    Path(PLAN["record"]).write_text(json.dumps(exchanges))
    return status


if __name__ == "__main__":
    sys.exit(main())
