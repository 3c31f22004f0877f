"""The names of the columns that a model was fitted on, by which later tables are read."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from gingham.core.feeds import Checked, FeedError, FeedWarning
from gingham.core.feeds.faults import listed
from gingham.errors import warn

_FILE = "gingham_columns.json"  # Among a saved model's assets, where other backends pass it by.


class FittedColumns:
    """For each argument that was a table, such as "x" or "x[1]", the names of its columns."""

    def __init__(self) -> None:
        self._names: dict[str, list[str]] = {}

    def aligned(self, argument: str, table: Checked, learns: bool) -> Checked:
        """Return the table with its columns in the fitted order. `learns` keeps any new names."""
        source = table.source
        if table.array.ndim < 2 or list(source.columns) == list(range(len(source.columns))):
            return table  # pandas numbers the columns that have no names.
        given = [str(name) for name in source.columns]
        fitted = self._names.get(argument, given)
        if given != fitted:
            given = _as_fitted(given, fitted)
            if _are_some_replaced(set(given), set(fitted)):
                raise FeedError(_difference(source.locate(()), given, fitted))
            order = _order(given, fitted)
            if order != sorted(order):
                columns = [source.columns[position] for position in order]
                table = Checked(
                    table.array[:, order], table.dtype, replace(source, columns=columns)
                )
                given = [given[position] for position in order]
            if given != fitted and not source.batch:
                warn(_difference(source.locate(()), given, fitted), FeedWarning)
        if learns:
            self._names[argument] = given
        return table

    def save(self, directory: str) -> None:
        if self._names:
            Path(directory, _FILE).write_text(json.dumps(self._names), "utf-8")

    def load(self, directory: str | None) -> None:
        if directory is not None and (path := Path(directory, _FILE)).exists():
            self._names = json.loads(path.read_text("utf-8"))


def _as_fitted(given: list[str], fitted: list[str]) -> list[str]:
    """Respell the names that differ from a missing one only in case or in spaces around them."""
    known, present = set(fitted), set(given)
    missing = {name.strip().casefold(): name for name in fitted if name not in present}
    return [name if name in known else missing.pop(name.strip().casefold(), name) for name in given]


def _are_some_replaced(given: set[str], fitted: set[str]) -> bool:
    """Where no name is shared, as in another sensor's readings, the names say nothing."""
    return bool(given & fitted and given - fitted and fitted - given)


def _order(given: Sequence[str], fitted: Sequence[str]) -> list[int]:
    """Put the known columns in their fitted order, and the others after them."""
    places: dict[str, list[int]] = {}
    for position, name in enumerate(given):
        places.setdefault(name, []).append(position)
    known = [places[name].pop(0) for name in fitted if places.get(name)]
    return known + sorted(position for left in places.values() for position in left)


def _difference(place: str, given: list[str], fitted: list[str]) -> str:
    missing, new = (
        sorted(set(a) - set(b), key=a.index) for a, b in ((fitted, given), (given, fitted))
    )
    changes = [
        f"{word}: {listed(names)}." for word, names in (("Missing", missing), ("New", new)) if names
    ]
    return (
        f"In {place}: the columns are not those that the model was fitted on. {' '.join(changes)}\n"
        f"Rename or select them to be {listed(fitted)}. If only their names differ, pass "
        "table.to_numpy()."
    )
