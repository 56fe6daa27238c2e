"""Run a script as Python would, and patch torch when the script imports it.

`paceline run` replaces its own process with `python SCRIPT` (`interpreter`), so Python itself sets
up `sys.argv`, `sys.path` and `__main__`, and decides the exit status. That interpreter imports
`boot/sitecustomize.py` as it starts, which hands over to `startup`.

`paceline doctor` stays, as the parent of its command (`supervisor`), and leaves that file on the
path, so that every Python process of the job comes to `observing`.

A process that the script starts gets Paceline from `children`, and turns it on only if it becomes a
rank (`activation`). Its figures come back through `relay`, for `gathering` and then `farewell`.

`startup` and the modules it imports load before the script does. They import only what Python has
already loaded: any other module, once in `sys.modules`, would hide a file of that name in the
script's folder. Later imports go through `shadowing.OwnImports`.
"""
