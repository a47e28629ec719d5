"""Data sets: their orders, and their files as people save them."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.sparse import csr_array
from scipy.stats import chisquare

import curvoco as cv
from curvoco.envs import Data, orders

CLEAN = "a,b,y\n1.5,-2,1\n0.25,3e2,0\n7,0.1,1\n"
FEATURES, TARGETS = [[1.5, -2], [0.25, 300], [7, 0.1]], [1, 0, 1]
KEYS = jax.random.split(jax.random.key(0), 12_000)


@pytest.fixture
def read(tmp_path):
    def read(text, loss="squared", **options):
        (tmp_path / "data").write_bytes(text if isinstance(text, bytes) else text.encode())
        return Data.read(tmp_path / "data", loss, **options)

    return read


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), {"target": "y"}),
        (CLEAN.replace("\n", "\r"), {}),
        (CLEAN.replace(",", ";"), {}),
        (CLEAN.replace(",", "\t"), {}),
        (CLEAN.replace(",", "  "), {}),
        (CLEAN.replace(",", " , "), {"target": "Y"}),
        (CLEAN.replace(",", ";").replace(".", ","), {}),
        ("\n" + CLEAN.replace("\n", "\n,,\n\n"), {}),
        (CLEAN.replace("\n", ",,\n"), {}),
        ("Trial 3; spring, 2020\n\n" + CLEAN, {}),
        ("My data;;\n" + CLEAN.replace(",", ";"), {}),
        (CLEAN[6:], {"target": -1}),
        ("y,a,b\n1,1.5,-2\n0,0.25,300\n1,7,0.1", {}),
        ("a\tt\tb\ty\n1.5\t4:35\t-2\t1\n.25\t5:01\t300\t0\n7\t6:00\t.1\t1", {"drop": "t"}),
        (
            "1.5 08:00:00 -2 1\n.25 09:00:00 300 0\n7 10:00:00 .1 1",
            {"drop": np.int64(1), "target": np.int64(3)},
        ),
        ("t,a,b,y\n1 4:35,1.5,-2,1\n2 4:35,.25,300,0\n3 4:35,7,.1,1", {"drop": np.array([0])}),
        ("1 1:1.5 2:-2 # note\n0 1:0.25 2:300\n1 1:7 2:0.1\n", {"drop": []}),
        ("# " + CLEAN.replace(",", " "), {}),
        (CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",FALSE\n"), {}),
        (",y,a,,b\n,1,1.5,,-2\n,0,0.25,,300\n,1,7,,0.1", {"target": 1}),
        ("n,a,b,y\nu,1.5,-2,1\nv,0.25,300,0\nw; x,7,0.1,1", {"drop": "n"}),
        ('"a, cm","b","y"\n' + CLEAN[6:].replace("7", '"7"'), {}),
        ("y,a,b\n1,1.5,-2\n0,0.25,300\n1,7,0.1", {"target": 0}),
        ("id,a,b,y\nu,1.5,-2,1\nv,0.25,300,0\nw,7,0.1,1", {"drop": ["id"]}),
        ("1 1:1.5 2:-2\n0 1:0.25 2:300\n1 1:7 2:0.1\n", {}),
        (
            "\ufeff# note\r\n1 0:1.5 1:-2 \r\n\r\n0 0:0.25 1:300\r\n+1\t0:7 1:.1",
            {"zero_based": True},
        ),
    ],
)
def test_files_as_they_are_saved_give_the_same_arrays(read, text, options):
    data = read(text, **options)
    assert_array_equal(data.features, FEATURES)
    assert_array_equal(data.targets, TARGETS)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("3e2", ""), {}, "line 3, column 'b': the cell is empty"),
        ("\n" + CLEAN.replace("3e2", "NaN"), {}, "line 4, column 'b': 'NaN' is not a finite"),
        (CLEAN.replace("7,0.1,1", "7,0.1"), {}, "line 4, column 'y': the cell is empty"),
        (CLEAN.replace("0.25", "0,25"), {}, "line 3 has more cells than line 1"),
        ("a,name,y\n1,x,2\n3,z,4", {}, "line 2, column 'name'.*drop="),
        ("a;y\n1,250;2\n3;4", {}, "line 2, column 'a'.*decimal=','"),
        ("1,NA,3\n4,5,6", {}, "line 1.*could be names or data"),
        ("NA,NA\n4,5\n6,7", {}, "line 1.*could be names or data"),
        ("a,b\nNA,NA\n6,7", {}, "line 2, column 'a'"),
        ("0,1\n0.5,6", {}, "could be names or data"),
        ("#DIV/0!,inf\n5,6", {}, "could be names or data"),
        ("a,b,\nNA,NA,NA\n1,2,3", {"header": True}, "line 2 has more cells"),
        ('n,a,b\n"big,1,2\nx,3,4\nsmall",5,6\nq,7,8', {"drop": "n"}, "line 2 opens a quote"),
        ("0,1,2\n4,5,6", {}, "could be names or data"),
        (",a,y\n0,1,2\n1,3,4", {}, r"column 1 has no name.*drop=\[0\]"),
        ("price,area,rooms\n1,2,3", {}, "target=.*0: 'price', 1: 'area', 2: 'rooms'"),
        ("label,a,y\n1,2,3", {}, "cannot tell which column is the target"),
        ("x,y,z\n1,2,3", {}, "cannot tell which column is the target"),
        (CLEAN[6:], {}, "cannot tell which column is the target"),
        ("a,b,c\n0,5,1\n1,6,0\n1,7,0", {"loss": "hinge"}, "cannot tell which column"),
        (CLEAN, {"target": "z"}, "unknown target 'z'"),
        (CLEAN, {"dim": 2}, "dim does not apply to a CSV"),
        ("a,b,y\n", {}, "no row of data"),
        ("", {}, "empty"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("1 1:2\n1 0:1 1:2", {}, "line 2.*zero_based=True"),
        ("1 1:2\n1 3:2", {"dim": 2}, "line 2.*more than dim = 2"),
        ("1 1:2\n\n1 1:0,5", {}, "line 3"),
        ("1 1:2\n1 1:nan", {}, "line 2.*not finite"),
    ],
)
def test_what_is_not_plain_is_refused_with_its_place(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


@given(
    st.lists(st.lists(st.floats(-1e30, 1e30), min_size=3, max_size=3), min_size=1, max_size=5),
    st.sampled_from(",;\t"),
)
def test_every_digit_survives(read, rows, separator):
    data = read(pd.DataFrame(rows, columns=list("aby")).to_csv(sep=separator, index=False))
    assert_array_equal(np.column_stack([data.features, data.targets]), rows)


def test_the_base_of_libsvm_indices_is_never_guessed(read):
    assert_array_equal(read("1 2:5\n", dim=3).features, [[0, 5, 0]])
    assert_array_equal(read("1 2:5\n", zero_based=True).features, [[0, 0, 5]])


def test_labels_0_and_1_are_signs(read):
    assert_array_equal(read(CLEAN, "hinge").targets, [1, -1, 1])
    assert_array_equal(
        Data(FEATURES, np.array([True, False, True]), "logistic").targets, [1, -1, 1]
    )
    with pytest.raises(
        ValueError, match=r"all 0 and 1, for the hinge loss, got 2.0 at index \[1\]"
    ):
        Data(FEATURES, [1, 2, 1], "hinge")


def test_two_class_loss_takes_the_only_column_with_two_values(read):
    data = read("cured,age,dose\n1,30,1\n0,40,2\n1,50,3", "Logistic")
    assert_array_equal(data.targets, [1, -1, 1])
    assert_array_equal(data.features, [[30, 1], [40, 2], [50, 3]])


def test_boolean_table_without_header_keeps_its_first_row(read):
    data = read("True,False,True\nFalse,False,True\nTRUE,true,false", target=-1)
    assert_array_equal(data.features, [[1, 0], [0, 0], [1, 1]])


def test_pandas_objects_with_different_indexes_are_refused():
    frame, series = pd.DataFrame(FEATURES), pd.Series(TARGETS)
    assert_array_equal(Data(frame[::-1], series[::-1], "squared").features, FEATURES[::-1])
    for construct in [
        lambda: Data(frame, series[::-1], "squared"),
        lambda: Data(frame[1:], series[:2], "squared"),
        lambda: cv.sets.Polytope(frame, series[::-1]),
        lambda: cv.sets.Box(series, series[::-1] + 1),
        lambda: cv.envs.LeastSquares(series[:2][::-1], features=frame),
    ]:
        with pytest.raises(ValueError, match="different indexes"):
            construct()


@pytest.mark.parametrize("impl", ["threefry2x32", "philox2x32"])
def test_resampled_rows_are_uniform_for_any_key_size(impl):
    keys = jax.random.split(jax.random.key(0, impl=impl), 3000)
    counts = np.bincount(jax.jit(jax.vmap(lambda key: orders.uniform_row(key, 3)))(keys))
    assert chisquare(counts, [1000] * 3).pvalue > 1e-3 > chisquare(counts, [900, 1000, 1100]).pvalue


def test_data_frames_are_their_numbers():
    frame = pd.DataFrame(FEATURES, columns=["a", "b"]).convert_dtypes()
    assert_array_equal(Data(frame, [True, False, True], "squared").features, FEATURES)
    assert_array_equal(Data(csr_array(FEATURES), pd.Series(TARGETS), "squared").features, FEATURES)
    with pytest.raises(TypeError, match="its column 'name' holds"):
        Data(frame.assign(name="x"), TARGETS, "squared")
    with pytest.raises(ValueError, match="masked"):
        Data(np.ma.masked_equal(FEATURES, 7), TARGETS, "squared")


@pytest.mark.parametrize("rows", [1, 257, 1000])
def test_a_shuffle_takes_every_row_once(rows):
    def order(key):
        return jax.vmap(lambda i: orders.shuffled_row(orders.shuffle(key), i, rows))(
            jnp.arange(rows)
        )

    assert_array_equal(np.sort(jax.jit(jax.vmap(order))(KEYS[:3])), [np.arange(rows)] * 3)


def test_all_orders_are_equally_likely():
    def order(key, rounds):
        words = orders.shuffle(key)[:rounds]
        return jax.vmap(lambda i: orders.shuffled_row(words, i, 4))(jnp.arange(4))

    def evidence(rounds):
        drawn = np.asarray(jax.jit(jax.vmap(lambda key: order(key, rounds)))(KEYS))
        counts = list(collections.Counter(map(bytes, drawn)).values())
        return chisquare(counts + [0] * (24 - len(counts))).pvalue

    assert evidence(0) < 1e-3 < evidence(None)


def test_an_experiment_file_finds_its_data_beside_it(tmp_path):
    (tmp_path / "rows.csv").write_text(CLEAN)
    (tmp_path / "run.toml").write_text("""
        rounds = 3
        seeds = 1
        domain = { kind = "Ball", dim = 2 }
        learners = { kind = "OGD" }
        [env]
        kind = "Corrupted"
        budget = 2
        attack = { kind = "FlipAttack", rounds = 1 }
        env = { kind = "Data", path = "rows.csv", loss = "logistic", target = "y" }
    """)
    env = cv.experiment.read(tmp_path / "run.toml")["env"]
    assert_array_equal(env.env.features, FEATURES)
    assert env.env.gradient_bound(cv.sets.Ball(2)) == pytest.approx(np.hypot(0.25, 300))
