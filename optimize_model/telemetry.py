"""Turns off the telemetry of the libraries that we run, in this process and in every one that it starts.

Each library reads its variable once, as it loads, so this module is imported before any of them.
"""

import os

SWITCHES = {
    "ORT_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
}

os.environ.update(SWITCHES)
