"""Where a loop's outer checkpoints go, if they leave working memory."""

import dataclasses

# Besides a segment's carries, working memory holds one that is on its way out or in.
IN_TRANSIT = 1


@dataclasses.dataclass(frozen=True)
class Offload:
    # An absolute path, or None for the host's memory.
    directory: str | None

    def __str__(self) -> str:
        return "in host memory" if self.directory is None else f"in files under {self.directory}"
