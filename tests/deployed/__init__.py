"""The files in deploy/, checked and run without a container engine.

The programs come from `.ci/install-deployed`, or else from the PATH.
"""
