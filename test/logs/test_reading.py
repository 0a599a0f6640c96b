"""A table gives the same logs however it was saved, or a message with the cause and the row."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tianshou_ext as tx

ROLES = {"observations": ["level", "mode"], "actions": ["pump"], "reward": "profit"}
ARRAYS = ("observations", "actions", "rewards", "episode", "step", "goes_on", "terminated")


def table(rows=72):
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "when": pd.date_range("2024-02-01", periods=rows, freq="h"),
            "level": rng.uniform(0, 5000, rows).round(2),
            "mode": rng.choice(["Kühlen", "None", "eco, slow"], rows),
            "note": "",
            "pump": rng.random(rows),
            "profit": rng.normal(size=rows),
        }
    )


def read(source, **more):
    return tx.read_logs(source, **ROLES | more)


def of_text(text, **more):
    Path("t.csv").write_bytes(text.encode())
    return tx.read_logs("t.csv", **{"observations": ["x"], "actions": ["u"], "reward": "r"} | more)


def same(a, b):
    return str(a) == str(b) and all(np.array_equal(getattr(a, name), getattr(b, name)) for name in ARRAYS)


@pytest.mark.parametrize(
    ("before", "options", "after"),
    [
        ("", {}, ""),
        ("", {"sep": ";", "decimal": ",", "date_format": "%d.%m.%Y %H:%M"}, ";;;;;\n;;;;;\n"),
        ("", {"sep": "\t", "date_format": "%m/%d/%Y %I:%M %p"}, "\n\n"),
        ("", {"sep": "|", "date_format": "%d/%m/%Y %H:%M:%S"}, ""),
        ("", {"decimal": ",", "quoting": 1}, ""),
        ("\ufeff", {"lineterminator": "\r\n", "date_format": "%Y-%m-%dT%H:%M:%S+01:00"}, ""),
        ("", {"lineterminator": "\r", "date_format": "%Y/%m/%d %H:%M"}, ""),
        ('sep=;\n"Plant 3; the\nlevel, in litres";;\n\n', {"sep": ";"}, ""),
        ("", {"header": [" when", "level ", "mode", "", " pump ", "profit"]}, ""),
    ],
)
def test_as_spreadsheets_save_it(before, options, after):
    Path("t.csv").write_bytes((before + table().to_csv(index=False, **options) + after).encode())
    logs = read("t.csv", time="when")
    assert same(logs, read(table(), time="when"))
    assert (logs.gaps, logs.incomplete_rows, logs.observation_space["mode"].labels) == (
        0,
        0,
        ["Kühlen", "None", "eco, slow"],
    )
    assert np.array_equal(logs.observations[:, 0], table()["level"])


def test_parquet_an_index_of_times_and_newest_first():
    table().set_index("when").to_parquet("t.parquet")
    for source in ("t.parquet", table().set_index("when"), table()[::-1]):
        assert same(read(source, time="when"), read(table(), time="when"))


def test_thousands_need_the_decimal_mark():
    text = "x;u;r\n1.234;2;3\n2.500;4;5\n"
    with pytest.raises(tx.UsageError, match=r"1\.234 in t.csv may be a fraction or thousands"):
        of_text(text)
    assert of_text(text, decimal=",").observations[:, 0].tolist() == [1234, 2500]
    assert of_text(text, decimal=".").observations[:, 0].tolist() == [1.234, 2.5]
    with pytest.raises(tx.UsageError, match=r"Row 3 .*'1\.234,5' as x.*separates thousands"):
        of_text("x;u;r\n7,5;2;3\n1.234,5;4;5\n")


@pytest.mark.parametrize(
    ("text", "more", "message"),
    [
        ("title\nx,u,r\n1,2,3\n1,12 kW,3\n1,2,3\n", {}, "Row 4 of the logs has '12 kW' as u, which is no number"),
        ("x;u;r\n1,5;2;3\n#DIV/0!;2;3\n2,5;2;3\n", {}, "Row 3 of the logs has '#DIV/0!' as x"),
        ("x,u,r\nm,%,EUR\n1,2,3\n2,2,3\n", {}, "Row 2 of the logs has 'm' as x"),
        ("x,u,r\n5%,2,3\n6%,2,3\n", {}, "Row 2 of the logs has '5%' as x"),
        ("x,u,r\n1,2,3\n1,2,inf\n", {}, "Row 3 .* not finite"),
        ("x,u,r\n1,2,3\n1,5,2,3\n", {}, "Row 3 of t.csv has more cells"),
        ("x,u,r\n1,5,2,5,3,5\n1,5,2,5,3,5\n", {}, "Row 2 of t.csv has more cells"),
        ("x,u,rr\n1,2,3\n", {}, "Unknown column 'r'. Did you mean 'rr'"),
        ("x,u,r,x\n1,2,3,4\n", {}, "two columns called 'x'"),
        ("x,u,r\n", {}, "no rows"),
        ("", {}, "is empty"),
        ("x,u,r\n,1,2\n,1,2\n", {}, "column x is empty"),
        ("x,u,r\n1,2,3\n", {}, "No two complete rows"),
        ("x,u,r,t\n1,2,3,2024-10-27 02:00\n1,2,3,2024-10-27 02:00\n", {"time": "t"}, "Row 3 .*clocks were set back"),
        ("x,u,r,t\n1,2,3,2024-10-27\n1,2,3,Total\n", {"time": "t"}, "Row 3 .*'Total' as t, which is not understood"),
        ("x,u,r,e\n1,2,3,a\n1,2,3,b\n1,2,3,a\n", {"episode": "e"}, "Row 4 .*after rows of other episodes"),
        ("x,u,r,d\n1,2,3,0\n1,2,3,2\n", {"end": "d"}, "Row 3 .*neither true nor false"),
        ("x,u,r\n1,2,3\n1,9,3\n", {"spaces": {"u": (0, 5)}}, r"Row 3 .*outside \(0, 5\)"),
        ("x,u,r\n1,on,3\n1,On,3\n", {"spaces": {"u": ["on", "off"]}}, "Row 3 .*'On' as u, which is none of"),
        ("x,u,r\n1,2,3\n", {"spaces": {"v": (0, 5)}}, "Unknown column"),
        ("x,u,r\n1,2,3\n", {"actions": ["x"]}, "named twice"),
    ],
)
def test_what_is_refused(text, more, message):
    with pytest.raises(tx.UsageError, match=message):
        of_text(text, **more)


def test_files_that_are_no_utf8_table():
    table().to_csv("t.csv", encoding="cp1252")
    for source, message in [("t.csv", "CSV UTF-8"), ("t.xlsx", "workbook"), ("none.csv", "Cannot read"), ([1], "list")]:
        with pytest.raises(tx.UsageError, match=message):
            read(source)


def test_a_gap_or_an_empty_cell_splits_an_episode_and_is_counted():
    rows = ["0,1,1,1", "1,2,1,1", "2,,1,1", "3,4,1,1", "4,5,1,1", "7,6,1,1", "8,7,1,1", ",8,1,1", "10,9,1,1"]
    logs = of_text("\n".join(["t,x,u,r", *rows]), time="t")
    assert logs.observations[:, 0].tolist() == [1, 2, 4, 5, 6, 7, 9]
    assert logs.goes_on.tolist() == [True, False, True, False, True, False, False]
    assert logs.step.tolist() == [0, 1, 3, 4, 7, 8, 10]
    assert (logs.gaps, logs.incomplete_rows) == (2, 2)
    blank = of_text("x,u,r\n1,1,1\n2,1,1\n\n3,1,1\n4,1,1\n")
    assert (blank.goes_on.tolist(), blank.incomplete_rows) == ([True, False, True, False], 1)


def test_episodes_that_interleave_and_end_early():
    frame = pd.DataFrame(
        {"unit": list("ababa") + ["c"] * 3, "t": [0, 0, 1, 1, 2, 5, 6, 7], "x": range(8), "u": 1, "r": 1}
    )
    roles = {"observations": "x", "actions": "u", "reward": "r"}
    logs = tx.read_logs(frame, **roles, episode="unit", time="t")
    assert logs.observations[:, 0].tolist() == [0, 2, 4, 1, 3, 5, 6, 7]
    assert (np.flatnonzero(logs.terminated).tolist(), logs.episode_length) == ([4], 3)
    assert logs.mean_return() == pytest.approx(8 / 3)
    by_ends = tx.read_logs(frame.assign(done=["no", "no", "TRUE", "", "yes", "no", "no", "no"]), **roles, end="done")
    assert (by_ends.episode.tolist(), by_ends.terminated.tolist()) == (logs.episode.tolist(), logs.terminated.tolist())


def test_one_long_record_is_cut_and_nothing_in_it_ends():
    logs = read(table(450))
    assert (np.bincount(logs.episode).tolist(), logs.terminated.any()) == ([200, 200, 50], False)
    assert read(table(450), episode_length=24).episodes == 19


def test_spaces_are_inferred_and_can_be_overridden():
    frame = table(100).assign(pump=[0, 2.5, 5, 5] * 25, level=[1, 2] * 50)
    logs = read(frame)
    assert (logs.action_space["pump"].labels, logs.actions[:4, 0].tolist()) == ([0, 2.5, 5], [0, 1, 2, 2])
    assert logs.observation_space["level"].shape == ()
    logs = read(frame, spaces={"pump": (0, 8), "level": ["2", "1"]})
    assert (logs.action_space["pump"].high, logs.observations[:2, 0].tolist()) == (8, [1, 0])
    with pytest.raises(tx.UsageError, match="101 different texts"):
        read(table(101).assign(mode=[f"job {i}" for i in range(101)]))
