"""Shows a model's download, conversion and loading on standard error."""

from typing import Any

from tqdm import tqdm


class ProgressBar:
    """An `on_progress` callback, with one bar for each stage."""

    def __init__(self) -> None:
        self._stage: tuple[str, int] | None = None
        self._bar: tqdm[Any] | None = None

    def __call__(self, stage: str, done: int, total: int) -> None:
        # A download may learn its size only once it has begun.
        if self._bar is None or (stage, total) != self._stage:
            self.close()
            self._stage, self._bar = (stage, total), _new_bar(stage, total)
        if done and not total:
            self._bar.bar_format = "{desc}: {n_fmt}B"
        self._bar.update(done - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._stage = None


def _new_bar(stage: str, total: int) -> "tqdm[Any]":
    # Stages count bytes, apart from loading, which counts to 100.
    layout = {0: "{desc}", 100: "{l_bar}{bar}|"}.get(total)
    return tqdm(desc=stage, total=total or None, unit="B", unit_scale=True, leave=False, bar_format=layout)
