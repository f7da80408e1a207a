"""Records a script that does not know of tensortap.

Note [Recording a script with no edit]
`tensortap run` replaces itself with an ordinary `python script.py`, so the script has its own
process, arguments, signals and exit code. It only adds the folder `startup` to PYTHONPATH, and its
settings to the environment. Python imports `startup/sitecustomize.py` when it starts, which waits
until the script imports torch and then calls `finder.install`. Processes that the script or a
launcher starts inherit both variables, so each rank records itself.
"""
