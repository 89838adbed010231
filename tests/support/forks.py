"""Processes that start with their imports done.

A Python process has one fork server, which keeps the environment of whichever test started it. So
a child must set whatever it needs beyond the variables of tests/conftest.py by itself.
"""

import multiprocessing

_preloaded = []


def forks_with(*modules):
    _preloaded.extend(modules)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_preloaded)
    return context
