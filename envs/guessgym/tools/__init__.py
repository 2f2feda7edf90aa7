"""Tools for a model to call: functions, classes, bare schemas and MCP servers.

`protocol.py` says what all of them offer, and `toolbox.py` runs a model's calls on them.
"""
