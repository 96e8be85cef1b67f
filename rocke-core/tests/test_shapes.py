"""Files of shapes, as spreadsheets and logs save them."""

import json

import attrs
import pytest

import rocke
from rocke._shape_files import _reader, _rows, read_shapes
from rocke.testing import use_plugins


@attrs.frozen
class Pool:
    Rows: int
    row_length: int
    dtype: str = attrs.field(default="fp16")
    scale: float = 1.0
    padded: bool = False
    arch: str | None = None

    @dtype.validator
    def _known(self, _, value):
        if value not in ("fp16", "bf16"):
            raise rocke.ArgumentError(f"no dtype {value!r}")

    def facts(self):
        return attrs.asdict(self, filter=lambda field, _: field.name != "arch")


@pytest.fixture
def read(toy, hooks, tmp_path):
    def read(content, **options):
        (path := tmp_path / "shapes").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        return read_shapes(path, note=read.notes.append, **options)

    read.notes = []
    pool = attrs.evolve(rocke.families()["fill"], name="pool", request=Pool)
    with use_plugins({**toy.plugins, "pool": hooks(families=[pool])}, installed=False):
        yield read


BOTH = [Pool(4096, 12, "bf16", 0.5, True), Pool(7, 2000)]
CLEAN = "Rows,row_length,dtype,scale,padded\n4096,12,bf16,0.5,true\n7,2000,,,\n"
FIRST = {"Rows": 4096, "row_length": 12, "dtype": "bf16", "scale": 0.5, "padded": True}
SECOND = {"Rows": 7, "row_length": 2000}

FORMS = {
    "clean": CLEAN,
    "bom and crlf": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16 and tabs": CLEAN.replace(",", "\t").encode("utf-16"),
    "old mac": CLEAN.replace("\n", "\r"),
    "german": "sep=;\nROWS;Row Length;DType;scale;padded\n4.096;12,0;BF16;0,5;TRUE\n7;2000;;;\n",
    "title, gaps and total": (
        "Our shapes,,\n\n,rows,row-length,dtype,scale,padded\n,,,,,\n"
        ',"4,096", 12.0 ,bf16,5e-1,yes\n# rare\n,7,"2,000"\nTotal,4103,2012\nSaved on Monday\n'
    ),
    "another code page": (
        "note,rows,row_length,dtype,scale,padded\ncafé,4096,12,bf16,.5,1\nx,7,2000,NaN,,no\n"
    ).encode("cp1252"),
    "joined files": CLEAN + CLEAN,
    "joined files with other columns": (
        "rows,row_length,dtype,scale,padded\n4096,12,bf16,0.5,true\nrow_length;rows\n2000;7\n"
    ),
    "a note of two lines": (
        'note,rows,row_length,dtype,scale,padded\n"up, then\ndown",4096,12,bf16,0.5,1\n,7,2000\n'
    ),
    "tabs and blank first cells": (
        "dtype\trows\trow_length\tscale\tpadded\tus, median\nbf16\t4096\t12\t.5\t1.0\n\t7\t2000\n"
    ),
    "a name that holds other separators": (
        "rows,\trow_length,\tdtype,scale,padded,time (us; a|b)\n4096,\t12,bf16,.5,1,3\n7,2000\n"
    ),
    "quotes in names, and a type in a note": (
        "rows,row_length,dtype,scale,padded,a 'b' c,d \"e\" f\n4096,12,bf16,.5,1,fp32\n7,2000\n"
    ),
    "blanks and a short row": "rows row_length dtype scale padded\n4096 12 bf16 .5 1\n7 2000\n",
    "aligned blanks and a short row": (
        "rows row_length dtype scale padded\n4096         12  bf16    .5      1\n   7       2000\n"
    ),
    "comments that hold numbers": CLEAN + "#1,1\n# 2,2\n## old,3\n#gone\n",
    "markdown": (
        "| rows | row_length | dtype | scale | padded |\n|---|--:|---|---|---|\n"
        "| 4096 | 12 | bf16 | 0.5 | true |\n| 7 | 2000 | | | |\n"
    ),
    "aligned": "rows row_length dtype scale padded\n 4096   12 bf16 0.5 1 \n    7 2000 - - -\n",
    "json lines": f"{json.dumps(FIRST)}\n\n{json.dumps({**SECOND, 'dtype': None})}",
    "json list": json.dumps([FIRST, SECOND], indent=2),
    "log": (
        f'starting\n12:00 [a] {json.dumps({**FIRST, "pid": 1})} ok\n{{"event": "idle"}}\n'
        f'# {{"rows": 1, "row_length": 1}}\n{json.dumps({**FIRST, "pid": 2})}\n'
        f'{{"ROWS": "7", "row_length": 2000.0}}\n{{"Rows": 9, "row_le'
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_reads_as_the_clean_one_does(read, form):
    assert read(FORMS[form]) == BOTH


def test_labels_fences_and_events_that_share_a_key_lose_no_shape(read):
    assert read("```\nlayer,rows,row_length\n#2 proj,7,2000\n# old,1,1\n```\n") == BOTH[1:]
    events = [{"event": "start", "arch": "toy"}, {"event": "step", "rows": 32}, SECOND]
    assert read("\n".join(map(json.dumps, events))) == BOTH[1:]


@pytest.mark.parametrize("label", ["#1", "#12.b", '"#up"', "#N/A", '""""', '5" wide', ""])
def test_a_label_loses_no_shape(read, label):
    text = f"layer,rows,row_length\n{label},1,2\n{label},3,4\n"
    assert read(text) == [Pool(1, 2), Pool(3, 4)]


@pytest.mark.parametrize(
    ("header", "comment", "second"),
    [
        ("rows,row_length", "# row_length,rows", Pool(3, 4)),
        ("rows,row_length", "# many rows with a short row_length", Pool(3, 4)),
        ("# rows,row_length", "# many rows with a short row_length", Pool(3, 4)),
        ("# rows,row_length", "# row_length,rows", Pool(4, 3)),
    ],
)
def test_a_comment_is_a_header_only_where_headers_begin_so(read, header, comment, second):
    assert read(f"{header}\n1,2\n{comment}\n3,4\n") == [Pool(1, 2), second]


def test_a_comment_that_could_be_a_labelled_row_is_told_of(read):
    assert read("layer,rows,row_length\n# 1,1,2\nup,3,4\n") == [Pool(3, 4)]
    assert "line 2 is a comment" in read.notes[0]


def test_a_row_that_fits_a_family_and_its_variant_is_the_familys(read, toy, hooks):
    variant = attrs.make_class(
        "Back", {"depth": attrs.field(default=1, type=int)}, (Pool,), frozen=True
    )
    families = [
        attrs.evolve(rocke.families()["fill"], name=name, request=request)
        for name, request in (("pool", Pool), ("pool_backward", variant))
    ]
    with use_plugins({**toy.plugins, "pool": hooks(families=families)}, installed=False):
        assert read("rows,row_length\n1,2") == [Pool(1, 2)]
        assert read("rows,row_length\n1,2", family="pool_backward") == [variant(1, 2)]
        assert read("family,rows,row_length,depth\npool,1,2,1") == [Pool(1, 2)]
        with pytest.raises(rocke.ArgumentError, match="line 2: pool has no field 'depth'"):
            read("family,rows,row_length,depth\npool,1,2,3")


def test_thousands_of_shapes_are_read_in_order_and_each_once(read):
    rows = "".join(f"{index % 3000},2\n" for index in range(4000))
    assert read(f"rows,row_length\n{rows}") == [Pool(index, 2) for index in range(3000)]


@pytest.mark.parametrize(
    ("module", "limit", "cause"),
    [
        (_rows, "MAX_BYTES", "over 3 bytes"),
        (_rows, "MAX_LINES", "over 3 lines"),
        (_reader, "MAX_SHAPES", "over 3 distinct shapes"),
    ],
)
def test_a_file_past_a_limit_is_refused(read, monkeypatch, module, limit, cause):
    monkeypatch.setattr(module, limit, 3)
    with pytest.raises(rocke.ArgumentError, match=cause):
        read("n\n1\n2\n3\n4\n")


def test_notes_past_the_first_twenty_are_counted(read):
    read("rows,row_length\n1,2\n" + "aside\n" * 23)
    assert len(read.notes) == 21 and read.notes[-1].endswith("and 3 more such notes")


def test_what_is_passed_over_is_told_once(read):
    read(FORMS["log"])
    assert [note.partition(": ")[2] for note in read.notes] == [
        "the column 'pid' is no field, and is passed over",
        "line 3 has no shape, and is passed over",
        "line 7, the last, is cut short, and is passed over",
    ]


def test_rows_name_their_family_and_arch_and_options_override_them(read, toy):
    mixed = "family,arch,n,rows,row_length\nFill,toy,5,,\npool,other,,1,2\n"
    assert read(mixed) == [toy.request(5, arch="toy"), Pool(1, 2, arch="other")]
    assert read(mixed, family="pool", arch="toy") == [Pool(1, 2, arch="toy")]
    defaults = {"Row-Length": "3", "dtype": "bf16"}
    assert read("rows,dtype\n1,\n2,fp16", defaults=defaults) == [Pool(1, 3, "bf16"), Pool(2, 3)]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "neither JSON nor a header.*pool needs Rows, row_length"),
        ("1,2\n3,4", "neither JSON nor a header"),
        ("rows,row_length\n", "no shapes"),
        (b"PK\x03\x04", "save it as CSV"),
        ("rows,row_length\n1,2\n4,096,2", "line 3 has 3 cells"),
        ("rows,row_length\n1.000,2", "line 2: Rows is 1.000, which may mean 1 or 1000"),
        ("rows;row_length\n1,000;2", "may mean 1 or 1000"),
        ("rows,row_length\n4.10E+03,2", "may be rounded"),
        ("rows,row_length\n#REF!,2\n1,2", "line 2: Rows is '#REF!'"),
        ("rows,row_length\n1.5,2", "write a whole number"),
        ("rows,row_length\n\n\n1,", "line 4: it has no value for row_length"),
        ("rows,row_length,dtpye\n1,2,bf16", "did you mean 'dtype'"),
        ("rows,row_length,ROWS\n1,2,3", "two columns 'rows'"),
        ("rows,row_length,dtype\n1,2,int3", "line 2: no dtype 'int3'"),
        ('rows,row_length,note\n1,2,"open\n3,4,x\n', "line 2: a quote is never closed"),
        ('rows,row_length,note\n1,2,"\n3,4,"\n', "line 2: a quote is never closed"),
        ('note,rows,row_length\n",1,2\n",3,4\n', "line 2: a quote is never closed"),
        ("id rows row_length scale\n   1    2          3\n", "line 2 has 3 cells.*write -"),
        ("# rows row_length scale\n1 2 3\n", "line 2 has 3 cells"),
        ("layer,rows,row_length\n#up,1,2\n", "line 2 may be a comment, or a shape"),
        ("input_dtype,rows,row_length\nE,1,2\n", "did you mean 'dtype'"),
        ("rows,row_length,is_padded\n1,2,1", "did you mean 'padded'"),
        ("rows,row_length,precision\n1,2,\n1,2,bf16", "line 3: the column 'precision' holds"),
        ("1,2\nrows,row_length\n3,4", "line 1 may be a shape or a title"),
        ("n,rows,row_length\n1,2,3", "fill and pool; pass --family"),
        ('{"family": "pol", "n": 1}', "did you mean 'pool'"),
        ('{"n": true}', "write a whole number"),
        ('{"n": 1}\n{"n": 2\n{"n": 3}', "line 2 is not JSON"),
        pytest.param('{"n": ' + "[" * 10**5 + "}", "nests too deeply", id="deep"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused_with_the_cause(read, content, cause):
    with pytest.raises(rocke.ArgumentError, match=f"shapes: .*{cause}"):
        read(content)


def test_a_family_called_sum_is_no_row_of_totals(toy, hooks, read):
    named = attrs.evolve(rocke.families()["pool"], name="sum")
    with use_plugins({**toy.plugins, "sum": hooks(families=[named])}, installed=False):
        assert read("family,rows,row_length\nsum,7,2000\nTotal,7,2000\n") == [Pool(7, 2000)]
