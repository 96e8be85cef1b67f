"""What `Kernel.check` found."""

from __future__ import annotations

from collections.abc import Sequence

from attrs import frozen

_HEADINGS = "arch", "case", "result", "error", "registers", "spills", "LDS", "conflicts"
_MOST_NOTES = 6


@frozen(kw_only=True)
class Row:
    """One case on one arch. What was not found out there is None.

    Attributes:
        case: The sizes, the types, how the arrays lie if not densely, and any tuned constants.
        where: "emulated", "on the GPU", "compiled" if nothing here runs the arch, or "declined".
        error: The largest error, as a share of its tolerance.
        failure: What was wrong, if anything.
        refusal: Why it was declined.
        conflicts: The cycles that bank conflicts cost.
    """

    arch: str
    case: str
    where: str = "compiled"
    error: float | None = None
    failure: str | None = None
    refusal: str | None = None
    registers: int | None = None
    spills: int | None = None
    lds_bytes: int | None = None
    conflicts: int | None = None

    @property
    def cells(self) -> list[str]:
        result = self.where if self.error is None else f"right, {self.where}"
        error = None if self.error is None else f"{self.error:.2{'f' if self.error < 100 else 'g'}}"
        counts = error, self.registers, self.spills, self.lds_bytes, self.conflicts
        texts = ("-" if count is None else str(count) for count in counts)
        return [self.arch, self.case, "FAILED" if self.failure else result, *texts]


@frozen(repr=False)
class Report:
    """Its rows. As text it is a table, and then the first few failures and refusals."""

    name: str
    rows: Sequence[Row]

    def __repr__(self) -> str:
        table = [_HEADINGS, *(row.cells for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in table]
        notes: dict[str, str] = {}
        for row in sorted(self.rows, key=lambda row: not row.failure):
            if note := row.failure or row.refusal:
                notes.setdefault(note, f"{row.arch}, {row.case}: {note}")
        heading = f"{self.name}, with each error as a share of its tolerance:"
        return "\n".join([heading, *lines, *list(notes.values())[:_MOST_NOTES]])
