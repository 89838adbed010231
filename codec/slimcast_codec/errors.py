"""What can be wrong with a package or a patch, and the root of all of Slimcast's errors."""


class SlimcastError(Exception):
    """An expected failure. Its message is one sentence, with the cause and the next step."""


class PackageError(SlimcastError):
    """A package or a patch cannot be used."""


class NotAPackageError(PackageError):
    """The file is of some other kind."""


class UnsupportedVersionError(PackageError):
    """The file is in a format version that this release does not know."""


class TruncatedError(PackageError):
    """The file ends before its declared length."""


class ChecksumError(PackageError):
    """The file's bytes, or the model rebuilt from them, are not the ones that were written."""


class LimitError(PackageError):
    """The file declares a size beyond the format's limits."""


class MalformedError(PackageError):
    """The checksum holds, but the contents break the format's rules."""


class WrongBaseError(PackageError):
    """A patch was made for another package."""


class BadKeyError(SlimcastError):
    """A file is not the kind of key that was asked for."""


class SelfTestError(SlimcastError):
    """A model's answers are not the ones recorded when it was packed."""
