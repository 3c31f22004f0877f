"""The promotion table as Markdown. `python -m gingham.dtypes.table` prints it for the manual."""

from gingham.core.dtypes.catalog import FLOATS, INTEGERS
from gingham.core.dtypes.promotion import Kind, promote

KINDS: tuple[Kind, ...] = ("bool", *INTEGERS, *FLOATS, int, float)


def _short(kind: Kind) -> str:
    if not isinstance(kind, str):
        return f"`{kind.__name__}`"
    return kind.replace("float", "f").replace("uint", "u").replace("int", "i")


def promotion_table() -> str:
    """Return the dtype that each pair of operands gives under the current default float."""
    rows = [["", *map(_short, KINDS)], ["---"] * (len(KINDS) + 1)]
    for left in KINDS:
        rows.append([f"**{_short(left)}**", *[_short(promote(left, right)) for right in KINDS]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(promotion_table())
