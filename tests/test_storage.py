"""A saved result is verified when it is loaded, and saving harms no existing file."""

import os
import random
import signal
import subprocess
import sys

import pytest
import xarray as xr
from support import DATA

import curvoco as cv
from curvoco.results.files import replacing

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX files and signals")


@pytest.fixture
def result():
    return cv.load(DATA / "result_format_1.nc")


@pytest.fixture
def path(result, tmp_path):
    cv.save(result, tmp_path / "result.nc")
    return tmp_path / "result.nc"


def test_every_flipped_bit_is_detected_before_parsing(path, monkeypatch):
    monkeypatch.setattr(xr, "load_dataset", lambda *_, **__: pytest.fail("it was parsed"))
    content = path.read_bytes()
    indices = [*range(64), *range(len(content) - 260, len(content))]
    for index in indices + random.Random(0).sample(range(len(content)), 500):
        flipped = bytes([content[index] ^ 1 << index % 8])
        path.write_bytes(content[:index] + flipped + content[index + 1 :])
        with pytest.raises(ValueError, match="does not match its checksum"):
            cv.load(path)


def test_a_truncated_zeroed_or_extended_end_is_detected(path):
    content = path.read_bytes()
    for damaged in (
        content[:-1],
        content[:-300],
        content[:-4096] + bytes(4096),
        content + b"\n",
        b"",
    ):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match="damaged"):
            cv.load(path)


def test_an_edited_result_is_not_reported_as_damaged(result, path, tmp_path):
    xr.testing.assert_identical(xr.load_dataset(path), result)
    edited = cv.load(path).isel(round=[0, 2]).assign(note=1.5).assign_attrs(author="me")
    cv.save(edited, tmp_path / "saved.nc")
    edited.to_netcdf(tmp_path / "plain.nc")
    for name in "saved.nc", "plain.nc":
        xr.testing.assert_identical(cv.load(tmp_path / name), edited)
    xr.Dataset({"note": 1.5}).to_netcdf(path, mode="a")
    xr.testing.assert_identical(cv.load(path), result.assign(note=1.5))


def test_coordinates_with_whitespace_stay_coordinates(result, path):
    names = "learners.OGD 2.step_size", "a\tb"
    labelled = result.assign_coords({name: ("env.p", [0.1, 0.2]) for name in names})
    for expected in labelled, labelled.isel({"env.p": 0}), labelled.rename({"env.p": "env p"}):
        cv.save(expected, path)
        xr.testing.assert_identical(cv.load(path), expected)


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_replaced_file_keeps_its_permissions(result, path, tmp_path, mode):
    path.chmod(mode)
    os.utime(path, (0, 0))
    (link := tmp_path / "link.nc").symlink_to(path)
    cv.save(result, link)
    assert path.stat().st_mode & 0o777 == mode and path.stat().st_mtime > 0 and link.is_symlink()


@posix
def test_a_read_only_file_and_a_fifo_are_refused(result, path, tmp_path):
    path.chmod(0o444)
    os.mkfifo(fifo := tmp_path / "fifo")
    for target, reason in (
        (path, "read-only"),
        (fifo, "not a regular file"),
        (tmp_path, "directory"),
    ):
        inode = target.stat().st_ino
        with pytest.raises(ValueError, match=reason):
            cv.save(result, target)
        assert target.stat().st_ino == inode


def test_an_interrupt_in_a_finalizer_stops_the_save(result, path, monkeypatch):
    class Finalizer:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    def to_netcdf(*args, **options):
        Finalizer()
        return encode(*args, **options)

    encode, before = xr.Dataset.to_netcdf, path.read_bytes()
    monkeypatch.setattr(xr.Dataset, "to_netcdf", to_netcdf)
    with pytest.raises(KeyboardInterrupt):
        cv.save(result.isel(round=[0]), path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


KILLED_WRITER = """
import os, sys
from curvoco.results.files import replacing
with replacing(sys.argv[1]) as draft:
    draft.write_text("partial")
    os._exit(0)
"""


def test_a_save_deletes_the_draft_of_a_dead_process_only(result, path, tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER, path], check=True)
    assert len(list(tmp_path.glob(".curvoco-*/result.nc"))) == 1
    for name in "notes", "00000000-1-recent", "00000000-1-old":
        (tmp_path / f".curvoco-{name}").mkdir()
    os.utime(tmp_path / ".curvoco-00000000-1-old", (0, 0))
    with replacing(tmp_path / "concurrent") as draft:
        draft.write_text("complete")
        cv.save(result, path)
    expected = [".curvoco-00000000-1-recent", ".curvoco-notes", "concurrent", "result.nc"]
    assert sorted(os.listdir(tmp_path)) == expected
