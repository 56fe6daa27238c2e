"""Python imports this file at start-up when `paceline run` has put its folder on PYTHONPATH."""

import os
import sys

folder = os.path.dirname(__file__)
sys.path.remove(folder)
sys.path_importer_cache.pop(folder, None)

# The very Paceline that was launched, even if the script's path would find another one or none.
sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(folder))))
try:
    __import__("paceline")
finally:
    del sys.path[0]

from paceline.launch.startup import start  # noqa: E402

start()

# Give way to the installation's own sitecustomize. `site` expects an ImportError if there is none.
del sys.modules["sitecustomize"]
__import__("sitecustomize")
