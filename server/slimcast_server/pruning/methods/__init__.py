"""The three methods: CURL, the weak-layer penalty and network adjustment."""
