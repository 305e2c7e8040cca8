import shutil

import numpy as np
import pytest

from convlib.errors import ConvlibError
from convlib.sources.imatrix import read_imatrix
from tests.support.imatrices import random_sums, save_imatrix, save_legacy_imatrix

DENSE, EXPERTS = "blk.0.attn_q.weight", "blk.1.ffn_up_exps.weight"
SHAPES = {DENSE: (5, 12), EXPERTS: (3, 7, 8)}
both_forms = pytest.mark.parametrize("save", [save_imatrix, save_legacy_imatrix])


def read_all(path):
    imatrix = read_imatrix(path)
    imatrix.check_covers(SHAPES)
    found = {name: imatrix.for_weight(name, shape) for name, shape in SHAPES.items()}
    return {name: tensor.numpy() for name, tensor in found.items()}


def test_importance_is_the_sum_over_each_experts_count(tmp_path):
    entries = random_sums(SHAPES)
    # The extension says nothing of the form.
    path = save_imatrix(tmp_path / "imatrix.dat", entries)
    found = read_all(path)
    np.testing.assert_array_equal(found[DENSE], np.divide(*entries[DENSE])[0], strict=True)
    np.testing.assert_array_equal(found[EXPERTS], np.divide(*entries[EXPERTS]), strict=True)
    imatrix = read_imatrix(path)
    assert (imatrix.name, imatrix.dataset, imatrix.chunks) == ("imatrix.dat", "calibration.txt", 7)
    np.testing.assert_array_equal(imatrix.importance[EXPERTS].numpy(((1, 3), (2, 5))), found[EXPERTS][1:3, 2:5])
    assert imatrix.for_weight("output.weight", (9, 12)) is None


@pytest.mark.parametrize(("calls", "footer"), [(7, True), (0, False)])
def test_the_older_form_is_split_into_experts(tmp_path, calls, footer):
    entries = random_sums(SHAPES)
    path = save_legacy_imatrix(tmp_path / "imatrix.dat", entries, calls, footer)
    np.testing.assert_array_equal(read_all(path)[EXPERTS], entries[EXPERTS][0] / (calls or 1), strict=True)
    assert read_imatrix(path).dataset == ("calibration.txt" if footer else None)


@both_forms
def test_an_expert_that_was_never_used_has_equal_importance(tmp_path, save):
    entries = random_sums(SHAPES)
    entries[EXPERTS][0][1] = entries[EXPERTS][1][1] = 0
    found = read_all(save(tmp_path / "imatrix", entries))[EXPERTS]
    assert (found == 1).all(axis=1).tolist() == [False, True, False]


@both_forms
def test_formulas_do_not_depend_on_where_the_file_is(tmp_path, save):
    first = save(tmp_path / "one", random_sums(SHAPES))
    second = shutil.copy(first, tmp_path / "two")
    one, two = (read_imatrix(path).for_weight(EXPERTS, SHAPES[EXPERTS]) for path in (first, second))
    assert one.formula == two.formula


@both_forms
def test_a_file_cut_at_any_length_gives_one_line_or_the_same_values(tmp_path, save):
    path = save(tmp_path / "imatrix.bin", random_sums(SHAPES))
    content, whole, survived = path.read_bytes(), read_all(path), []
    for length in range(len(content)):
        path.write_bytes(content[:length])
        try:
            np.testing.assert_equal(read_all(path), whole)
            survived.append(length)
        except ConvlibError as error:
            assert "imatrix.bin" in str(error) and "\n" not in str(error)
    # Only GGUF's last padding and the older form's footer may be missing.
    assert all(length > len(content) - 32 for length in survived)


@both_forms
@pytest.mark.parametrize("value", [np.nan, np.inf, -1.0, 1e30])
def test_impossible_values_are_refused(tmp_path, save, value):
    entries = random_sums(SHAPES)
    entries[EXPERTS][0][2, 7] = value
    with pytest.raises(ConvlibError, match=f"imatrix.bin has a negative, huge or NaN value in {EXPERTS}"):
        read_all(save(tmp_path / "imatrix.bin", entries))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ([np.ones((1, 12), np.float32)], "only one of the sums and the counts"),
        ([np.ones((3, 12), np.float32), np.ones((2, 1), np.float32)], "one count for each expert"),
        ([np.ones((1, 12), np.float16), np.ones((1, 1), np.float32)], "F32 sums"),
        ([], "a GGUF file but no imatrix"),
    ],
)
def test_malformed_entries_are_refused(tmp_path, entry, message):
    with pytest.raises(ConvlibError, match=message):
        read_imatrix(save_imatrix(tmp_path / "imatrix.gguf", {DENSE: entry}))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"The calibration text, given by mistake.", "neither GGUF nor"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "Git LFS pointer"),
        (None, "is not a file"),
    ],
)
def test_other_files_are_refused(tmp_path, content, message):
    if content:
        (tmp_path / "imatrix.dat").write_bytes(content)
    with pytest.raises(ConvlibError, match=message):
        read_imatrix(tmp_path / "imatrix.dat")
