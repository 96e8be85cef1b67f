"""Finds hipblaslt-bench's command lines, YAML entries and results among a log's other text."""

from __future__ import annotations

import bisect
import functools
import re
from collections.abc import Iterable, Iterator

Cells = dict[str, str]
Found = Iterator[tuple[int, Cells | str]]

HOW_IT_RAN = frozenset(
    """
    api_method algo_method solution_index solution_name kernel_name requested_solution call_count
    iters cold_iters rotating rotating_buffer flush use_gpu_timer print_kernel_info initialization
    verify device workspace splitk wgm skip_slow_solution_ratio c_equal_d scale_type aux_type lde
    stride_e activation_arg2 us hipblaslt_gflops hipblaslt_gb/s cpu_gflops cpu_us norm_error atol
    rtol lowest_avg_freq lowest_median_freq avg_mclk median_mclk efficiency
    """.split()  # noqa: SIM905
)
"""Options and columns that make no difference to the problem."""

_DEFAULTS = {"transA": "N", "transB": "N", "precision": "f16_r"}
_SIZES = dict.fromkeys("mnk", "128")
_LONG_NAMES = {
    "sizem": "m",
    "sizen": "n",
    "sizek": "k",
    "batch": "batch_count",
    "f": "function",
    "r": "precision",
    "i": "iters",
    "j": "cold_iters",
    "v": "verify",
}

_COMMAND = re.compile(
    r'hipblaslt-bench"?((?:[ \t]|\\\n)+"?[-$](?:[^\n\\|>;&#\d]+|\d(?!>)|\\\n?)*+)'
)
"""A command, up to the end of its last line, a pipe, a redirection or a comment."""
_OPTION = re.compile(r"\s--?([A-Za-z][\w-]*)(?:[\s=]+(?!--?[A-Za-z])['\"]?([^\s'\"]+))?")
_FLOW_ENTRY = re.compile(r"\{\s*(\w+:[^{}]*)(\}?)")
_BLOCK_ENTRY = re.compile(r"(?m)^[ \t]*-[ \t]+([\w<&].*(?:\n(?:[ \t]+[^\s-].*|[ \t]*(?:#.*)?$))*)")
_PAIR = re.compile(r"(\w+):[ \t:]*['\"]?(\[[^\]]*\]|[^\s,'\"}]*)")
_HEADER = re.compile(r"(?:function,)?transA,transB,.*")
_BENCH_OUTPUT = re.compile(r"\]:?(?:function,)?transA,|hipBLASLt version:|Git Version:|Winner:")
_OTHER_BENCH = re.compile(r"\b(?:rocblas|hipblas)-bench(?=[ \t].*gemm)")
_DEVICE = re.compile(r"Device ID \d+ :.*?\b(gfx\w+)")


def scans(text: str) -> list[Found]:
    """The rows of each form, in the text's order. A row is for the last device that was named."""
    devices = [(line, found[1]) for line, found in matches(_DEVICE, text)]

    def on_device(found: Found) -> Found:
        for line, cells in found:
            if devices and isinstance(cells, dict):
                last = max(bisect.bisect(devices, (line, "")) - 1, 0)
                cells.setdefault("gcnArchName", devices[last][1])
            yield line, cells

    found = [_commands(text), _other_commands(text), _results(text)]
    if "transA" in text or "function:" in text:
        found += [_entries(pattern, text) for pattern in (_FLOW_ENTRY, _BLOCK_ENTRY)]
    return list(map(on_device, found))


def matches(pattern: re.Pattern[str], text: str) -> Iterator[tuple[int, re.Match[str]]]:
    """The matches outside comments, with their lines' numbers."""
    line, counted = 1, 0
    for found in pattern.finditer(text):
        line, counted = line + text.count("\n", counted, found.start()), found.start()
        if not _before(found).lstrip().startswith(("#", "//")):
            yield line, found


def _before(found: re.Match[str]) -> str:
    """The text before a match, on its line."""
    return found.string[found.string.rfind("\n", 0, found.start()) + 1 : found.start()]


def yaml_pairs(text: str) -> list[tuple[str, str]]:
    return _PAIR.findall(re.sub("#.*", "", text))


def _cells(pairs: Iterable[tuple[str, str]], defaults: Cells) -> Cells | str:
    cells: Cells = {}
    repeated = None
    for name, value in pairs:
        repeated = name if cells.setdefault(name, value) != value else repeated
    if repeated and "grouped_gemm" not in cells:
        return f"it has two values for {repeated[:40]}"
    return defaults | cells


@functools.lru_cache(maxsize=4096)
def _options(arguments: str) -> list[tuple[str, str]]:
    """A command's options. It is cached, as a program's log repeats a line for each call."""
    options = _OPTION.findall(" " + arguments.replace("\\\n", " "))
    return [(_LONG_NAMES.get(name, name), value or "true") for name, value in options]


def _commands(text: str) -> Found:
    is_logged = False
    for line, found in matches(_COMMAND, text):
        pairs = _options(found[1])
        names = {name for name, _ in pairs}
        is_unfinished = found.end() == len(text) and "compute_type" not in names
        if "$" in found[1]:
            yield line, "it has a variable of the shell's; tune what the script prints"
        elif names & {"yaml", "data"}:
            yield line, "its shapes are in another file; tune that one"
        elif is_logged and is_unfinished and "--api_method".startswith(found[1].split()[0]):
            yield line, "it is the last, and is cut short"
        elif not names & {"h", "help", "version"}:
            yield line, _cells(pairs, _DEFAULTS | _SIZES)
        is_logged = names >= {"api_method", "compute_type"}


def _other_commands(text: str) -> Found:
    """Refuses other libraries' commands, which a program may write to the same log."""
    for line, found in matches(_OTHER_BENCH, text):
        yield line, f"it is a command of {found[0]}, and only hipblaslt-bench's are read"


def _entries(pattern: re.Pattern[str], text: str) -> Found:
    has_defaults = "\nDefaults:" in f"\n{text}"
    for line, found in matches(pattern, text):
        pairs = [(n.replace("rocblas_function", "function"), x) for n, x in yaml_pairs(found[1])]
        names = {name for name, _ in pairs}
        # TunableOp may log an entry at the end of its own row.
        if not names & {"function", "transA"} or "TunableOp_" in _before(found):
            continue
        if pattern is _FLOW_ENTRY and not found[2]:
            yield line, "its entry is cut short, or holds another"
        elif has_defaults or "<<:" in found[1]:
            yield line, "its entry takes values from elsewhere; write them all in it"
        else:
            yield line, _cells(pairs, _DEFAULTS)


def _results(text: str) -> Found:
    """The results that the bench prints, each under a header. A plain table is read elsewhere."""
    if not (_BENCH_OUTPUT.search(text) or any(matches(_COMMAND, text))):
        return
    names: list[str] = []
    for line, content in enumerate(text.split("\n"), 1):
        if header := _HEADER.search(content):
            names = header[0].strip().split(",")
        elif names and re.match(r"[^,#]*(matmul,)?\b[NTC],[NTC],", content, re.IGNORECASE):
            first, *rest = content.strip().split(",")
            if len(cells := [first.split()[-1], *rest]) == len(names):
                yield line, dict(zip(names, cells, strict=True))
            else:
                yield line, f"it has {len(cells)} cells, and its header has {len(names)}"
