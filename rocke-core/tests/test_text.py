"""The IR's text form, and the verifier's diagnostics on kernels written in it."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rocke import IRError
from rocke.ir import Location, Op, parse, serialize, verify

# Version 1 of the format. Every later release must read this.
STORED = """\
rocke.ir 1
kernel "total" threads 64 ("x" %0: ptr<global>, "n" %1: i32) {
  %2: i32 = const[value = 0]() at "a \\"b\\".py" 3
  %3: i32 = const[value = 4]()
  %4: f32x2 = const[value = 1065353216]()
  %5: f32x2 = for(%2, %1, %3, %4) at "total.py" 5 (%6: i32, %7: f32x2) {
    %8: ptr<global> = offset(%0, %6)
    %9: f32x2 = global_load[align = 4](%8)
    %10: f32x2 = shuffle[indices = [1, 2]](%7, %9)
    yield(%10)
  }
  %11: i1 = icmp[predicate = "sgt"](%1, %2)
  if(%11) () {
    global_store[align = 8](%0, %5)
    yield()
  } () {
    yield()
  }
}
"""


def kernel(body):
    return parse(f'rocke.ir 1 kernel "k" threads 1 ("p" %p: ptr<global>, "n" %n: i32) {{{body}}}')


def test_stored_text_is_valid_and_prints_the_same():
    assert verify(parse(STORED)) == []
    assert serialize(parse(STORED)) == STORED


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + STORED.replace("\n", "\r\n"),
        STORED.replace("\n", "  // note\r\r").replace("  ", "\t"),
        STORED.replace("%1", "%other.name").rstrip(),
    ],
)
def test_spacing_line_ends_comments_and_names_do_not_matter(saved):
    assert serialize(parse(saved)) == STORED


@given(st.text())
def test_any_file_name_stays_text(name):
    original = kernel("")
    op = Op("barrier", location=Location(name, 1))
    changed = type(original)(original.name, 1, original.parameters, (op,))
    assert parse(serialize(changed)).ops[0].location == (name, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1, column 1: expected 'rocke.ir'"),
        (STORED.replace("ir 1", "ir 2"), "version 2, and this rocKE reads 1"),
        (STORED.replace("(%8)", "(%80)"), "line 8, column 40: %80 is not defined"),
        (STORED.replace("%3: i32", "%2: i32"), "line 4.*%2 is defined twice"),
        (STORED.replace("%9: f32x2", "%9: f33"), "unknown type 'f33'"),
        (STORED.replace("%9: f32x2", "%9: f32x9999"), "1 to 1024 elements"),
        (STORED.replace("value = 4", "value = " + "9" * 5000), "more than 64 bits"),
        (STORED.replace("align = 4", "align = 4, align = 8"), "given twice"),
        (STORED[:-3], "found the end of the text"),
        (STORED + "}", "expected the end"),
        (STORED.replace("  if(", "  a() () {" * 100_000 + "if("), "nest more than 64"),
    ],
    ids=lambda value: value[-30:],
)
def test_bad_text_is_refused_with_its_place(text, message):
    with pytest.raises(IRError, match=message):
        parse(text)


def test_text_past_the_size_limit_is_refused():
    with pytest.raises(IRError, match="the limit is 67108864"):
        parse(" " * (64 * 2**20 + 1))


@given(st.integers(0, len(STORED)), st.integers(0, 12), st.sampled_from([*'%1"(){}:, x', "", "i1"]))
def test_damaged_text_is_refused_or_reads_as_a_kernel(start, length, patch):
    try:
        damaged = parse(STORED[:start] + patch + STORED[start + length :])
    except IRError:
        return
    assert all(diagnostic.message for diagnostic in verify(damaged))
    assert serialize(parse(serialize(damaged))) == serialize(damaged)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("%a: i32 = addd(%n, %n)", "op 0: unknown op 'addd'; did you mean 'add'"),
        ("%a: i64 = add(%n, %n)", "add: result out is i64, but must be i32"),
        ("%a: i32 = add(%n)", "add has 2 operands, not 1"),
        ("%a: i32 = fadd(%n, %n)", "of class float, not i32"),
        ('%a: i32 = add(%a, %n) at "f.py" 9', "f.py:9: add: operand 0 is defined nowhere above"),
        ("%a: i8 = const[value = 200]()", "must fit the type"),
        ("%a: i32 = const()", r"takes the attributes ['value']"),
        ('%a: i1 = icmp[predicate = "eq i32 0, 0"](%n, %n)', "not one of eq, ne"),
        ("%a: f16 = bitcast(%n)", "size must stay the same"),
        ("%a: i64 = trunc(%n)", "must be narrower"),
        ("global_store[align = 3](%p, %n)", "power of two"),
        ("%v: i8x4 = bitcast(%n) %a: i8 = extract[index = 4](%v)", "op 1: extract: the index"),
        ("%v: i8x4 = bitcast(%n) %a: i8x1 = shuffle[indices = [8]](%v, %v)", "needs an index"),
        ("yield()", "only at the end of a region"),
        ("if(%n) () { yield() } () { yield() }", "has the operands [i32], but needs [i1]"),
        ("for(%n, %n, %n) (%i: i32) { }", "must end in a yield"),
        ("%r: i32 = for(%n, %n, %n, %n) (%i: i32, %s: i32) { yield(%p) }", "yield gives [ptr<"),
        ("for(%n, %n, %n) (%i: i32) { yield() } %a: i32 = add(%i, %n)", "region that has ended"),
        ("barrier() () { }", "takes no region"),
    ],
)
def test_the_verifier_names_the_fault(body, message):
    assert message in str(verify(kernel(body))[0])


def test_the_verifier_reports_every_fault():
    assert [d.index for d in verify(kernel("x() barrier() y()"))] == [0, 2]


@pytest.mark.parametrize("name", ["", "a b", "k() {}", "9", "é", "a\\n"])
def test_a_kernel_name_is_an_identifier(name):
    (fault,) = verify(parse(STORED.replace('"total" t', f'"{name}" t')))
    assert "is not a name" in fault.message
