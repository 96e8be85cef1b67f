"""Masks and draws, against a sort of each row in float64."""

import ml_dtypes
import numpy as np
import pytest

import rocke
from rocke.lang import numpy_random
from rocke_family_norm import (
    apply_min_p,
    apply_top_k_top_p,
    sample,
    top_k_top_p_sampling_from_logits,
    top_k_top_p_sampling_from_probs,
)

BF16, INF, NAN = ml_dtypes.bfloat16, np.inf, np.nan
SLACK = 4e-6
"""By how much of a row's whole weight a sum in fp32 may be off."""

ROWS, WIDTH = 96, 1000
"""Tests share the kernels for these. More than 512 scores near a cut are searched in memory."""

equal = np.testing.assert_array_equal
two_archs = pytest.mark.parametrize("arch", ["gfx950", "sm90"])


def logits_of(random, rows, width, dtype):
    """Peaked, flat, sorted, tied, tiny, huge and partly hidden rows, in turn."""
    kinds = [
        lambda x: 3 * x,
        lambda x: x / 4 - 7,
        lambda x: np.sort(x),
        lambda x: np.rint(x),
        lambda x: np.where(x > 1.5, x, -INF),
        lambda x: np.where(x > -0.5, x, -6e4),
        lambda x: np.where(x > 2, 0.0, -0.0),
        lambda x: x * 1e-4,
        lambda x: np.where(x > 0, x, NAN),
        lambda x: x * 1e4,
        lambda x: np.where(x > 2.5, 1.0, 0.0),
    ]
    made = [kinds[row % len(kinds)](random.standard_normal(width)) for row in range(rows)]
    return np.array(made).astype(dtype)


def filters_of(random, rows, width):
    """Each is off in some rows, in every way that it can be."""
    small, large = random.integers(1, 33, rows), random.integers(1, width + 1, rows)
    off = random.choice([0, -1, width, width + 1, 2**31 - 1, -(2**31)], rows)
    shares = [random.random(rows), 1 - random.random(rows) ** 4]
    wild = random.choice([1, 1, 1, 2, INF, NAN, 0, -1, -INF], rows)
    top_k = np.choose(random.integers(0, 3, rows), [small, large, off]).astype(np.int32)
    return top_k, np.choose(random.integers(0, 3, rows), [*shares, wild]).astype(np.float32)


def kept(row, k, p, *, min_p=0, temperature=1, splits_ties=False, slack=0):
    """A row's weights, and 0 for what is dropped. It follows vLLM's steps, in ascending order."""
    row = np.nan_to_num(row.astype(np.float64), nan=-INF, neginf=-INF)
    order = np.argsort(row, kind="stable")
    if (top := row.max()) == -INF:
        return np.zeros(len(row)), np.zeros(len(row), bool)
    ascending = row[order]
    weights = np.exp((ascending - top) / temperature)
    keep = (ascending > -INF) & ~(weights < min(min_p * (1 - 4 * slack), 1))
    if 0 < k < len(row):
        keep &= ascending >= ascending[-k]
    sums = (weights * keep).cumsum()
    last = np.arange(len(row)) if splits_ties else ascending.searchsorted(ascending, "right") - 1
    if p < 1:
        keep &= (sums[last] > (1 - float(p) - slack) * sums[-1]) | (last == len(row) - 1)
    return (weights * keep)[order.argsort()], keep[order.argsort()]


def assert_masked(got, logits, ks, ps, **options):
    for own, row, k, p in zip(got.astype(np.float64), logits.astype(np.float64), ks, ps):  # noqa: B905
        surely, maybe = (
            kept(row, k, p, splits_ties=True, slack=x, **options)[1] for x in (-SLACK, SLACK)
        )
        equal(own, np.where((own > -INF) & maybe | surely | np.isnan(row), row, -INF), f"{k} {p}")


def tokens_at(share, weights, slack):
    """Those at which the running sum may pass that share."""
    sums = weights.cumsum()
    return (sums - weights - slack <= share * sums[-1]) & (share * sums[-1] <= sums + slack)


def assert_drawn(token, shares, row, k, p, *, min_p, temperature):
    """It is kept, and is where docs/sampling.md says that those random numbers lead."""
    options = {"min_p": min_p, "temperature": temperature}
    (least, surely), (most, maybe) = (kept(row, k, p, slack=x, **options) for x in (-SLACK, SLACK))
    assert maybe[token] or (token == 0 and not maybe.any())
    if 0.75 <= p < 1 and not (0 < k < len(row) or min_p > 0):
        whole = kept(row, 0, 1, **options)[0]
        for share in shares[1:]:
            if (tried := tokens_at(share, whole, SLACK * whole.sum()))[token]:
                return
            assert not surely[tried].all()
    assert tokens_at(shares[0], most, SLACK * most.sum() + (most - least).sum())[token]


def shares_of(seed, offset, row, attempt=0):
    bits = numpy_random.philox(seed, seed >> 32, offset, offset >> 32, row, attempt)[0]
    return (bits >> 8) / 2**24


def sample_rows(arch, logits, **given):
    """`sample`, with an array for each parameter, so that all calls have the same kernels."""
    usual = {"temperature": 1, "top_p": 1, "min_p": 0, "top_k": 0, "seed": 0, "offset": 0}
    types = *[np.float32] * 3, np.int32, np.int64, np.int64
    pairs = zip((usual | given).items(), types, strict=True)
    return sample(logits, **{x: np.full(len(logits), y, t) for (x, y), t in pairs}, arch=arch)


def check_draws(arch, random, logits):
    rows, (ks, ps) = len(logits), filters_of(random, *logits.shape)
    min_ps = random.choice(np.float32([0, 0, 0, 0, NAN, -1, 1e-3, 0.3, 1, 7]), rows)
    temperatures = random.choice(np.float32([1, 1, 0.3, 0.7, 2, 50]), rows)
    seeds, offsets = random.integers(-(2**63), 2**63, (2, rows))
    own = {"min_p": min_ps, "temperature": temperatures}
    tokens = sample_rows(arch, logits, top_k=ks, top_p=ps, seed=seeds, offset=offsets, **own)
    for n, shares in enumerate(shares_of(seeds, offsets, 0, np.c_[:5]).T):
        options = {name: float(values[n]) for name, values in own.items()}
        assert_drawn(tokens[n], shares, logits[n], ks[n], ps[n], **options)


def test_a_mask_is_that_of_a_sort(arch):
    for random in map(np.random.default_rng, range(3)):
        logits, filters = logits_of(random, ROWS, WIDTH, "f4"), filters_of(random, ROWS, WIDTH)
        assert_masked(apply_top_k_top_p(logits, *filters, arch=arch), logits, *filters)


def test_a_token_is_that_of_a_sort_and_its_random_number(arch):
    for random in map(np.random.default_rng, range(3)):
        check_draws(arch, random, logits_of(random, ROWS, WIDTH, "f4"))


@two_archs
@pytest.mark.slow
@pytest.mark.parametrize(("width", "dtype"), [(1, "f2"), (16_001, BF16), (2**20, "f4")])
def test_any_vocabulary_and_type_is_drawn_and_masked(arch, width, dtype):
    random = np.random.default_rng(width)
    logits = logits_of(random, 2 if width == 2**20 and arch != "sm90" else 22, width, dtype)
    check_draws(arch, random, logits)
    filters = filters_of(random, *logits.shape)
    assert_masked(apply_top_k_top_p(logits, *filters, arch=arch), logits, *filters)


@two_archs
def test_tokens_have_their_distribution(arch):
    """Pearson's statistic, within 4 standard deviations of its mean on either side."""
    row, count = np.random.default_rng(0).standard_normal(WIDTH).astype("f4"), 2000
    for filters in ({"top_k": k, "top_p": p} for k, p in [(0, 1), (60, 0.8), (0, 0.75)]):
        logits, step = np.tile(row, (count, 1)), np.arange(count)
        tokens = sample_rows(arch, logits, temperature=0.7, seed=5, offset=step, **filters)
        weights, is_kept = kept(row, *filters.values(), temperature=0.7)
        assert is_kept[tokens].all()
        # Rare tokens share a bin.
        bins = np.unique(np.where(weights * count / weights.sum() < 8, -1, np.arange(WIDTH)),
                         return_inverse=True)[1]  # fmt: skip
        expected = np.bincount(bins, weights) * count / weights.sum()
        found, used = np.bincount(bins[tokens], minlength=len(expected)), expected > 0
        statistic, freedom = ((found - expected)[used] ** 2 / expected[used]).sum(), used.sum() - 1
        assert abs(statistic - freedom) < 4 * np.sqrt(2 * freedom)


def test_a_temperature_of_0_gives_the_first_of_the_largest(arch):
    random = np.random.default_rng(0)
    logits, (ks, ps) = logits_of(random, ROWS, WIDTH, "f4"), filters_of(random, ROWS, WIDTH)
    temperatures = random.choice([0, -1, NAN], ROWS)
    tokens = sample_rows(arch, logits, temperature=temperatures, top_k=ks, top_p=ps, seed=ks)
    equal(tokens, np.nanargmax(logits, 1))


def test_wild_rows_give_a_token_that_is_not_hidden(arch):
    random = np.random.default_rng(0)
    kinds = [[NAN], [-INF], [NAN, -INF], [INF], [INF, 0, NAN], [3.4e38, -3.4e38], [1e-45, 0, -INF]]
    logits = np.float32([random.choice(kinds[n % len(kinds)], WIDTH) for n in range(ROWS)])
    ks, ps = filters_of(random, ROWS, WIDTH)
    temperatures, min_ps = random.choice([0, 1e-45, 1, 3e38, INF, NAN], (2, ROWS))
    tokens = sample_rows(arch, logits, temperature=temperatures, top_k=ks, top_p=ps, min_p=min_ps)
    drawn, has_one = logits[np.arange(ROWS), tokens], (logits > -INF).any(1)
    assert (drawn[has_one] > -INF).all()
    assert (drawn[(logits == INF).any(1)] == INF).all()
    assert not tokens[~has_one].any()
    masked = apply_top_k_top_p(logits, ks, ps, arch=arch)
    equal(np.fmax.reduce(masked, 1), np.fmax.reduce(logits, 1))


@two_archs
def test_with_its_own_seed_a_row_gives_one_token_in_any_batch_and_with_any_strides(arch):
    random = np.random.default_rng(0)
    logits, (ks, ps) = logits_of(random, ROWS, WIDTH, "f4"), filters_of(random, ROWS, WIDTH)
    own = {"top_k": ks, "top_p": ps, "seed": random.integers(0, 2**62, ROWS)}
    tokens = sample_rows(arch, logits, **own)
    turned = np.asfortranarray(logits)[:31:-1]
    equal(sample_rows(arch, turned, **{x: y[:31:-1] for x, y in own.items()}), tokens[:31:-1])
    unfiltered = sample(logits, seed=own["seed"], arch=arch)
    equal(unfiltered, sample_rows(arch, logits, seed=own["seed"]))


@two_archs
def test_one_seed_repeats_and_no_seed_does_not(arch):
    logits = np.zeros((2, ROWS // 2, WIDTH), np.float32)
    tokens = sample(logits, seed=2**64 - 3, offset=7, arch=arch)
    equal(tokens.ravel(), (shares_of(-3, 7, np.arange(ROWS)) * WIDTH).astype(int))
    assert (sample(logits, arch=arch) != sample(logits, arch=arch)).mean() > 0.8


def test_ties_at_the_cut_are_kept_by_top_k_and_split_by_vllms_top_p(arch):
    logits = np.full((ROWS, WIDTH), -INF, np.float32)
    logits[:, :3] = np.log([0.4, 0.3, 0.3])
    ks, ps = np.resize(np.int32([2, 0, 2]), ROWS), np.resize(np.float32([1, 0.6, 0]), ROWS)
    is_kept = apply_top_k_top_p(logits, ks, ps, arch=arch) > -INF
    equal(is_kept[:3, :4], [[1, 1, 1, 0], [1, 0, 1, 0], [1, 0, 0, 0]])
    for filters in {"top_k": 2}, {"top_p": 0.6}:
        assert set(sample_rows(arch, logits, seed=np.arange(ROWS), **filters)) == {0, 1, 2}


@two_archs
@pytest.mark.parametrize("order", ["top_k_first", "joint"])
def test_flashinfers_functions_draw_from_the_rows_that_indices_name(arch, order):
    """The top 2 of the second row have 0.7, of which 0.4 is over a half."""
    probs = np.float32([[0.4, 0.3, 0.3, 0], [0.1, 0.2, 0.3, 0.4]])
    indices, seeds = np.resize(np.int64([0, 1, 2**40, -1]), 400), np.zeros(400, np.uint64)
    function, rows = top_k_top_p_sampling_from_probs, probs
    if order == "joint":
        function, rows = top_k_top_p_sampling_from_logits, np.log(probs + 1e-30)
    tokens = function(rows, 2, 0.5, indices, order, seed=seeds, arch=arch)
    assert tokens.dtype == np.int64
    assert set(tokens[::4]) == {0, 1, 2}
    assert set(tokens[1::4]) == ({2, 3} if order == "joint" else {3})
    assert set(tokens) <= {0, 1, 2, 3}


@two_archs
@pytest.mark.parametrize(
    ("indices", "is_greedy", "greedy_tokens"),
    [([1, 0], [1, 0], [0, 1]), ([1, 0, 0], [1, 0], [0, 1, 1]), ([0, 0, 1], [1, 0, 1], [1, 0, 1])],
)
def test_thresholds_follow_the_rows_that_indices_name(arch, indices, is_greedy, greedy_tokens):
    """As in FlashInfer. Only where there are as many as the tokens alone are they the tokens'."""
    probs = np.full((2, 1000), 1, np.float32)
    probs[:, 7] = 1.001
    off = np.full(len(is_greedy), 1000, np.int32), np.ones(len(is_greedy), np.float32)
    on = np.where(is_greedy, 1, off[0]), np.where(is_greedy, 0, off[1])
    for k, p in (on[0], off[1]), (off[0], on[1]):
        tokens = top_k_top_p_sampling_from_probs(probs, k, p, np.int32(indices), seed=1, arch=arch)
        equal(tokens == 7, greedy_tokens)


@two_archs
def test_min_p_masks_what_is_less_likely_than_its_share_of_the_likeliest(arch):
    logits = np.log(np.tile([0.1, 0.5, 0.15, 0.25], (4, 1))).astype(np.float16)
    masked = apply_min_p(logits, np.float32([0, 0.25, 0.4, 1]), arch=arch)
    is_kept = [[1, 1, 1, 1], [0, 1, 1, 1], [0, 1, 0, 1], [0, 1, 0, 0]]
    equal(masked, np.where(is_kept, logits, -INF))


@two_archs
def test_empty_tensors_give_empty_results(arch):
    assert sample(np.zeros((0, 5), np.float32), arch=arch).shape == (0,)
    assert apply_min_p(np.zeros((3, 0), np.float32), 0.5, arch=arch).shape == (3, 0)


X = np.zeros((3, 8), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sample(X[:, :0]), "no token to draw"),
        (lambda: sample(np.zeros(2**20 + 1, np.float16)), "1048577"),
        (lambda: sample(X, top_k=1.5), "top_k is 1.5; pass an integer"),
        (lambda: sample(X, top_p=NAN), "top_p is nan"),
        (lambda: sample(X, temperature=-1), "temperature is -1"),
        (lambda: sample(X, seed=np.zeros(2, np.int64)), r"seed has the shape \(2,\)"),
        (lambda: apply_top_k_top_p(X, np.zeros(3), None), "k's dtype"),
        (lambda: apply_top_k_top_p(X, None, [0.5]), "^p is a list"),
        (lambda: top_k_top_p_sampling_from_probs(X.astype(int), 1, 1), "probs's dtype"),
        (lambda: top_k_top_p_sampling_from_probs(X, 1, 1, None, "both"), "filter_apply_order"),
        (lambda: top_k_top_p_sampling_from_probs(X, 1, 1, return_valid=True), "return_valid"),
        (lambda: top_k_top_p_sampling_from_logits(X, 1, 1, check_nan=True), "check_nan"),
        (lambda: top_k_top_p_sampling_from_logits(X, 1, 1, generator=1), "generator"),
    ],
)
def test_a_bad_argument_is_refused_by_its_name(call, message):
    with pytest.raises((rocke.ArgumentError, rocke.UnsupportedError), match=message):
        call()
