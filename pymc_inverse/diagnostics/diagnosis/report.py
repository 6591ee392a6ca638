"""The findings of `diagnose`, as a dataset that prints as a text report."""

import html
import textwrap
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

import numpy as np
import xarray as xr

_STATUS_COLORS = {"ok": "#2e8540", "caution": "#b8860b", "problem": "#d6332a", "skipped": "#888888"}
_WIDTH = 96


class Finding(NamedTuple):
    """The outcome of one check."""

    status: Literal["ok", "caution", "problem", "skipped"]
    finding: str
    value: float = np.nan
    advice: str = ""


class Report(xr.Dataset):
    """A dataset with the ``status``, ``finding``, ``value`` and ``advice`` of each ``check``."""

    __slots__ = ()

    @classmethod
    def from_findings(cls, findings: Mapping[str, Finding], solves: int) -> Report:
        """Build a report from the findings by check name."""
        columns: dict = {
            name: ("check", [getattr(finding, name) for finding in findings.values()])
            for name in Finding._fields
        }
        columns["trusted"] = all(finding.status != "problem" for finding in findings.values())
        return cls(columns, {"check": list(findings)}, {"solves": solves})

    def __repr__(self) -> str:
        if not self._is_complete():
            return super().__repr__()
        lines, width = [self._format_summary(), ""], 2 + max(map(len, self["check"].values))
        for check, status, finding, advice in self._iterate_rows():
            prefix = f"{status.upper() if status == 'problem' else status:<9}{check:<{width}}"
            indent = " " * len(prefix)
            lines += textwrap.wrap(finding, _WIDTH, initial_indent=prefix, subsequent_indent=indent)
            lines += textwrap.wrap(
                advice, _WIDTH, initial_indent=f"{indent}-> ", subsequent_indent=f"{indent}   "
            )
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        if not self._is_complete():
            return super()._repr_html_()
        cell = '<td style="text-align:left;vertical-align:top">{}</td>'
        rows = []
        for check, status, finding, advice in self._iterate_rows():
            badge = f'<b style="color:{_STATUS_COLORS[status]}">{status}</b>'
            text = html.escape(finding) + (f"<br><i>{html.escape(advice)}</i>" if advice else "")
            rows.append(f"<tr>{''.join(map(cell.format, (badge, html.escape(check), text)))}</tr>")
        return f"<p><b>{html.escape(self._format_summary())}</b></p><table>{''.join(rows)}</table>"

    def _is_complete(self) -> bool:
        return bool(self.sizes.get("check")) and all(name in self for name in Finding._fields)

    def _iterate_rows(self) -> Iterator[tuple[str, ...]]:
        names = ("check", "status", "finding", "advice")
        return zip(*(self[name].values.tolist() for name in names), strict=True)

    def _format_summary(self) -> str:
        def list_checks(status: str) -> str:
            return ", ".join(check for check, x, *_ in self._iterate_rows() if x == status)

        if list_checks("problem"):
            return f"Do not trust this run yet. See: {list_checks('problem')}."
        cautions, skipped = list_checks("caution"), list_checks("skipped")
        summary = f"Usable, with care. See: {cautions}." if cautions else "No problem found."
        return summary + (f" Not checked: {skipped}." if skipped else "")
