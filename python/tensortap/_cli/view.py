"""The command `view`."""

from __future__ import annotations

import argparse
import contextlib
import ipaddress

from tensortap._cli.filters import parse_names
from tensortap._cli.terminal import print_json
from tensortap._query.trial import Trial
from tensortap._reporters.view import listen, make_application, serve
from tensortap._text import note


def view(options: argparse.Namespace) -> int:
    trials, names = [Trial(run) for run in options.runs], parse_names(options.names)
    with listen(options.host, options.port) as listener:
        application = make_application(trials, names, options.host, listener)
        address, port = listener.getsockname()[:2]
        if not ipaddress.ip_address(address).is_loopback:
            note("warning: anyone who can reach this port can read these runs.")
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/"
        if options.json:
            print_json({"url": url})
        else:
            print(f"Serving at {url} until you press Ctrl-C.", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            serve(application, listener)
    return 0
