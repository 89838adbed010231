"""The HTML pages, which need no other file, no network and no script."""
