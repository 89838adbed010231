"""What the names of a data set's folders mean. They are compared in their `plain` form."""

from slimcast_client.system import list_files, plain

__all__ = ["SPLIT_NAMES", "list_files", "plain"]

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
