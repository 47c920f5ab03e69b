"""Makes requests and reads files as another user of the host, which only root can do."""

import json
import os
import subprocess
import sys

import pytest

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

# The imports come first, because the stranger may be unable to read Python's own files.
_PROGRAM = f"""
import encodings.idna, http.client, json, os, socket, sys, urllib.parse

def ask(method, url, body=None, headers={{}}):
    parts = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(parts.hostname, parts.port, timeout=60)
    connection.request(method, parts.path, body and json.dumps(body), headers)
    reply = connection.getresponse()
    return reply.status, reply.read().decode()

def can_read(path):
    return os.access(path, os.R_OK)

os.setgroups([])
os.setgid({NOBODY})
os.setuid({NOBODY})
print(json.dumps([globals()[name](*arguments) for name, *arguments in json.load(sys.stdin)]))
"""


def as_stranger(*calls):
    """Each call is `("ask", method, url, body, headers)`, which gives a status and a text, or `("can_read", path)`."""
    command = [sys.executable, "-I", "-c", _PROGRAM]
    return json.loads(subprocess.check_output(command, input=json.dumps(calls, default=str), text=True))
