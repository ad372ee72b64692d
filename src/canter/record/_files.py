"""Where a result may be written."""

from pathlib import Path

from canter._errors import UsageError


def check_place(target: Path) -> None:
    """Refuse, before any work is done, a place where no file can be."""
    if target.is_dir():
        raise UsageError(f"{target} is a folder")
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {target}: there is no folder {target.parent}")
