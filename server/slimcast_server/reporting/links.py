"""Links to a device, and how long a download takes over them."""

from dataclasses import dataclass

from slimcast_server.reporting.errors import ReportError

# For each of the record and the package, one to connect and one to ask. TLS would add more.
ROUND_TRIPS_A_FILE, FILES = 2, 2
LONGEST_DELAY_MS = 5000  # two round trips must end before the client takes them for a stall


@dataclass(frozen=True)
class Connection:
    name: str
    megabits: float  # a second
    delay_ms: float  # there and back

    def __post_init__(self) -> None:
        if not (0.001 <= self.megabits <= 100_000 and 0 <= self.delay_ms <= LONGEST_DELAY_MS):
            raise ReportError("A link has 0.001 to 100,000 Mbit/s, and a delay of up to 5,000 ms.")

    def sending(self, size: int) -> float:
        return 8 * size / (self.megabits * 1e6)

    @property
    def asking(self) -> float:
        return ROUND_TRIPS_A_FILE * self.delay_ms / 1000

    def download_seconds(self, size: int) -> float:
        return FILES * self.asking + self.sending(size)


NAMED_LINKS = (
    Connection("congested Wi-Fi", 2, 100),
    Connection("good Wi-Fi", 50, 5),
    Connection("LTE-M", 0.3, 200),
)
